"""The test suite of ehs-repro. CONTRIBUTING.md says which tests to run when."""
