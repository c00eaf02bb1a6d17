"""Reading a sample changes some state, and each worker changes only its own copy of it.

A worker gets a copy of the dataset, its transforms, the collate function and the variables that they use.
The data stays the same only if nothing has to cross between those copies. So a fresh copy is compared before
and after reading, and every change must be explained:

- A cache, a handle or a scratch buffer is explained if samples come out the same in any order, and if
  reading the same samples again leaves it as it was.
- A random generator is left to the check for repeated randomness, which can reseed it.
- A record, such as a count for a log line, is explained if neither the samples nor other code can use it.

Anything else rules out the settings that it would break.
"""
