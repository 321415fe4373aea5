"""The workloads and measurements behind `infini-ops bench`."""
