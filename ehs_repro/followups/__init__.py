"""Runs a case together with the follow-up runs that it needs, each in a new engine.

Follow-up runs include a control, a sweep over layer ids, a run on two ranks, a race in the opposite
order, and a run with a known bug's fix.
"""
