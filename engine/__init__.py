"""One request from plan to trace: routes, execution, conversation state and budgets."""
