"""Running on several machines with Ray: replicas behind the server, and workers for batch jobs.

Ray reads its settings as it is imported. So `session` sets them, and a module here that imports
Ray at its top is itself imported only inside a session.
"""
