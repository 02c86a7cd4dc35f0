"""What we tell the user about a hang, a death or a failed start.

`events` decides when to report. `gather` and `probes` find out the `facts`, `texts` words them, and
`log` sends them out.
"""
