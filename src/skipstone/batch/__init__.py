"""Batch jobs: a file of prompts or requests goes in, and a file of replies comes out.

`rows` reads the input, `answers` has the server's own routes answer each row, and `journal` keeps
the answers so that a job that was killed can go on.
"""
