"""Plans of several calls: checked drafts, second opinions and caps on thinking.

At start-up `search` picks a menu of steps, and fits a `policy` that chooses among them. `replay` runs that
policy on recorded answers, which tests the promise. `planner` then writes and follows each request's plan.
"""
