"""Plumbing that knows nothing of data: errors, options, logging, threads, processes and the job's store."""
