"""The parts that `script.py` joins into one file. The harness itself never imports them."""
