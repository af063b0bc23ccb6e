"""Start loading a library that hangs, and wait until it has begun: LIBRARY MARK_FILE [fork]."""

import os
import sys
import threading
import time

import safeload

threading.Thread(target=safeload.Loader(timeout=999).load, args=sys.argv[1:2]).start()
while not os.path.exists(sys.argv[2]):
    time.sleep(0.01)
if "fork" in sys.argv[3:] and not os.fork():
    sys.stdin.read()
    os._exit(0)
