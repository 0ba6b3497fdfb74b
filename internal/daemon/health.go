package daemon

// Healthy is the check behind /healthz. It does not return while the daemon is stuck.
func (d *Daemon) Healthy() error { return d.healthy() }
