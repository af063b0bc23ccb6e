"""Print the slow modules that importing safeload and loading LIBRARY bring in."""

import sys

HEAVY = "asyncio argparse psutil packaging cloudpickle logging dataclasses"
HEAVY += " safeload.advice.messages safeload.commands.check safeload.guarding.guard"

before = set(sys.modules)
__import__("safeload").load(sys.argv[1])
print(set(HEAVY.split()) & set(sys.modules) - before)
