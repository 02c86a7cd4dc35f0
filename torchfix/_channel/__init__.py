"""All that the main process and a worker have to agree on."""
