"""Nodes that share the queues of one database, each passing calls to a queue's owner.

Ownership is only a hint. The head check of every append keeps a queue correct however many nodes
believe that they own it, so the nodes need not agree on anything, and there is no election.

    roster       who is there: heartbeats, in one record of the database
    peers        who can be reached: a connection to each of them
    ownership    who owns a queue: its rendezvous hash over those
    router       where this node sends each call, by all of the above
    proxy        one queue's calls, kept in order while its owner changes or fails
    outgoing     the calling end of a connection, and `incoming` the end that runs the calls
    connection   authentication, encryption and framing

A call makes one hop at most: the node that gets it runs it, whether or not it owns the queue.
"""
