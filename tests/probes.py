"""Every private name that tests reach for, so that a refactoring has one file to mend."""


def endpoint(handle):
    return handle._endpoint


def scheduler(handle):
    return endpoint(handle).scheduler


def actors(handle, kind):
    """The model's actors of one kind, such as "Batcher", oldest first."""
    prefix = endpoint(handle).name + "/"
    everyone = endpoint(handle).supervisor.actors
    return [actor for actor in everyone if actor.kind == kind and actor.name.startswith(prefix)]


def trace(engine):
    return engine.registry.supervisor.trace.records()


def policy(actor):
    """A batcher's, or a generation scheduler's."""
    return actor._policy


def collector(handle):
    return actors(handle, "Instance")[0]._copy.executor.runner.collector


def cache(handle):
    return getattr(scheduler(handle), "_cache", None)


def permits_held(engine):
    return engine.registry._limiter._policy.holding


def break_feeding(batcher):
    """Unlike a fault in its policy, a restart does not mend this one."""
    batcher._feed = None
