"""Reads one file of saved hidden states, in any tool's layout, and checks that file by itself.

The states have the shape [rows, columns, hidden], with a row for each token and a column for each
saved layer. A "vector" is the `hidden` values of one row in one column.
"""
