"""Prints the signal of each of six crashing probes in greenlets, then a load's path from a thread."""

import sys

framework, *search = sys.argv[1:]
if framework == "gevent":
    import gevent.monkey

    gevent.monkey.patch_all()
    from gevent.pool import Pool

    in_thread = gevent.get_hub().threadpool.apply
else:
    import eventlet.tpool

    eventlet.monkey_patch()
    from eventlet import GreenPool as Pool

    def in_thread(function):
        return eventlet.tpool.execute(function)


import safeload  # noqa: E402

for result in Pool().imap(lambda _: safeload.probe("widget", search=search), range(6)):
    print(result.attempts[0].signal)
print(in_thread(lambda: safeload.load("widget", search=search).path))
