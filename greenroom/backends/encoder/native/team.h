// Shares a run of phases among threads. A phase's tasks start once all earlier ones have ended.
//
// Every thread walks through the same phases, and draws numbered tasks from one counter. Unlike a
// barrier, this never waits for a thread that holds no task, such as one that is slow to wake.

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
  i64 ticket;      // The task that it has drawn.
  i64 first, end;  // The tasks of the phase that it has reached.
} Member;

enum { SPINS_BEFORE_YIELDING = 2000 };

static Member join(Team* team) {
  return (Member){team, omp_get_num_threads(), omp_get_thread_num(), team->drawn++, 0, 0};
}

static i64 first_task(Member* me, i64 count) {
  me->first = me->end, me->end += count;
  if (me->ticket >= me->end) return -1;
  for (i64 spins = 0; me->team->ended < me->first; spins++) {
    if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return me->ticket - me->first;
}

static i64 next_task(Member* me) {
  me->team->ended++;
  me->ticket = me->team->drawn++;
  return me->ticket < me->end ? me->ticket - me->first : -1;
}

#define EACH_TASK(task, me, count) \
  for (i64 task = first_task(me, count); task >= 0; task = next_task(me))

// A phase over `count` items, with one run of them, from `from` up to `to`, for each member.
#define EACH_SHARE(from, to, me, count)                                              \
  EACH_TASK(share, me, (me)->size)                                                   \
  for (i64 from = share * (count) / (me)->size, to = (share + 1) * (count) / (me)->size; \
       from < to; from = to)
