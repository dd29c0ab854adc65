"""The parts of each request's explanation tile its life, and none has a reason that is made up."""

from greenroom.observe.explain import tell
from greenroom.observe.tracefile.snapshot import look

# `explain` gives these where nothing was recorded. On virtual time the loop takes no time, so a
# moment that has one of them is a wait whose real reason is missing.
OF_THE_LOOP = {"event_loop", "handoff", "delivery", "cache_hit", "forgotten"}


def check_waterfalls(engine, *, live, exact):
    """For the live requests, or for all. A crash may lose a reason, so `exact` is for no crash.

    Gives how many are said to have been answered by the cache.
    """
    moment, cached = look(engine.registry), 0
    for request in dict.fromkeys(moment.requests()):
        if live and request.ended:
            continue
        told, at_ns = tell(moment, moment.story(request)), 0
        for part in told.parts:
            assert round(part.start * 1e9) == at_ns and part.seconds >= 0, str(told)
            at_ns += round(part.seconds * 1e9)
        assert at_ns == round(told.seconds * 1e9), str(told)
        unexplained = [wait for wait in told.waits if wait.reason in OF_THE_LOOP]
        assert not (exact and sum(wait.seconds for wait in unexplained) > 1e-5), str(told)
        cached += told.cached
    return cached
