"""Opens each library in a greenlet of its own. Prints its answer, or the signal that it died of."""

import ctypes
import sys

framework, *paths = sys.argv[1:]
if framework == "gevent":
    from gevent import monkey, pool

    monkey.patch_all()
    apply_all = pool.Pool().imap
else:
    import eventlet

    eventlet.monkey_patch()
    apply_all = eventlet.GreenPool().imap


def answer(path):
    try:
        return ctypes.CDLL(path).answer()
    except OSError as error:
        return error.attempts[0].signal


print(*apply_all(answer, paths))
