"""Names the variables that hold memory which is no part of the model or the step."""
