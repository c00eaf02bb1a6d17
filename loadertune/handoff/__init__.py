"""`loadertune handoff` times the ways to move a batch from producer processes to one consumer.

session.py runs in the supervisor, and decides what to time. It sends the requests of model.py to a trial
process, whose loop is in server.py. There, relay.py starts real producers, which send the batch of payload.py
through one of the links in links.py. table.py turns the timings into a report.
"""
