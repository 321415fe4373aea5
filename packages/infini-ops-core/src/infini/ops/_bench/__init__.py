"""The workloads and measurements behind `infini-ops bench` and `infini-ops tune`."""
