"""Keeps a script from changing the user's files while loadertune runs it.

A *fence* is a feature of the operating system that denies every write by default; see `fences`. Three things
then let the script carry on as if it could write. An *overlay* mount keeps its changes in a layer that is
thrown away. The *broker*, a thread of the supervisor outside the fence, makes new files on its behalf. The
*guard* patches Python's own file functions inside the script.

A file that the script did not create is *preexisting*, and is never changed. Writes to it go to a *stand-in*,
which is a scratch copy. Every file that the script does create is listed in the *journal*, and removed later.
"""
