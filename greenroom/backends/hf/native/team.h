// Shares a run of phases among threads. A phase's tasks start once all earlier ones have ended.
//
// Every thread walks through the same phases, and draws numbered tasks from one counter. Unlike a
// barrier, this never waits for a thread that holds no task, such as one that has lost its core.

#pragma once

#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

typedef struct {
  _Alignas(64) _Atomic i64 drawn;
  _Alignas(64) _Atomic i64 ended;
} Team;

typedef struct {
  Team* team;
  i64 size, index;
  i64 first, end;  // The tasks of the phase that it has reached.
  i64 held;        // How many of them it has drawn and not ended.
  double yielded_at;
} Member;

enum { SPINS_BEFORE_YIELDING = 2000 };
static const double YIELD_SECONDS = 0.001;  // Less than the system's time slice.

static Member join(Team* team) {
  return (Member){team, omp_get_num_threads(), omp_get_thread_num(), .yielded_at = omp_get_wtime()};
}

// A thread that shares its core gives it up here, holding nothing. If it waited to be preempted,
// that would be in a task, and the whole team would wait with it.
static void offer_core(Member* me) {
  if (me->size == 1 || omp_get_wtime() - me->yielded_at < YIELD_SECONDS) return;
  sched_yield();
  me->yielded_at = omp_get_wtime();
}

static void begin_phase(Member* me, i64 count) {
  me->first = me->end, me->end += count;
  for (i64 spins = 0; me->team->ended < me->first; spins++) {
    if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// Ends the tasks that it holds, and takes its share of those left, up to `most`. Returns the first
// of them, or -1 if there are none.
static i64 draw(Member* me, i64 most) {
  if (me->held) me->team->ended += me->held;
  offer_core(me);
  for (i64 next = me->team->drawn; next < me->end;) {
    me->held = MIN(DIVIDE_UP(me->end - next, me->size), most);
    if (atomic_compare_exchange_weak(&me->team->drawn, &next, next + me->held))
      return next - me->first;
  }
  me->held = 0;
  return -1;
}

#define EACH_TASK(task, me, count) \
  for (i64 task = (begin_phase(me, count), draw(me, 1)); task >= 0; task = draw(me, 1))

// For small tasks, or those that read memory in order: they are drawn in runs that get shorter.
#define EACH_IN_RUNS(task, me, count, most)                                                \
  for (i64 run = (begin_phase(me, count), draw(me, most)); run >= 0; run = draw(me, most)) \
    for (i64 task = run; task < run + (me)->held; task++)

// A phase over `count` items, with one run of them, from `from` up to `to`, for each member.
#define EACH_SHARE(from, to, me, count)                                              \
  EACH_TASK(share, me, (me)->size)                                                   \
  for (i64 from = share * (count) / (me)->size, to = (share + 1) * (count) / (me)->size; \
       from < to; from = to)

// Runs a statement on every thread of a new team, with `me` as its member.
#define IN_TEAM(me, count, ...)                      \
  do {                                               \
    Team team = {0};                                 \
    const int team_size = count;                     \
    _Pragma("omp parallel num_threads(team_size)") { \
      Member member = join(&team), *me = &member;    \
      __VA_ARGS__;                                   \
    }                                                \
  } while (0)
