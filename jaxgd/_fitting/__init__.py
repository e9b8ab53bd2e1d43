"""From a problem to its optimum: the planner, the routes, the supervisor and the verdict."""
