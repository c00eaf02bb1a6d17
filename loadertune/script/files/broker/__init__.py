"""Lets a script behind a fence make new files, whatever code or program makes them.

A fence refuses every write, since it cannot tell a new file from a preexisting one. So Linux is asked to
pause each system call that would change a file, and to show it to the broker, a thread of the supervisor. The
broker makes a new file itself and puts it in the journal. For a preexisting file, it hands out a scratch
copy.

Only the fence protects. Any call that the broker does not carry out goes on to the fence, which refuses it.
"""
