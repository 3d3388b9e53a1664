"""Writes a buffer to a file and reads it back: round_trip.py FILE"""

import os
import sys

import gpuferry

with gpuferry.connect() as ferry:
    data, back = ferry.alloc(16 << 20), ferry.alloc(16 << 20)
    data[:] = os.urandom(len(data))
    print(ferry.write(sys.argv[1], data, mode="atomic").result())
    print(ferry.read(sys.argv[1], back).result())
    assert bytes(back) == bytes(data)
