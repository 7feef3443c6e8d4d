"""The random search behind `hunt` and `check`: generates workloads and minimizes failures."""
