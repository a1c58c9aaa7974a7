"""Running a program and its variants, eagerly and under an executor, without leaving a trace."""
