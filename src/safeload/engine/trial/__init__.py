"""The trial of one plan: where the plan runs, what came of it, and whose verdict counts."""
