package daemon

// A daemon that is out of file descriptors turns away new clients and links, and tells each why. Those that it has go on.

import (
	"fmt"
	"time"
)

// shortageInterval is within the time that a probe, a dialler or a client that reconnects waits for its answer.
const shortageInterval = 500 * time.Millisecond

// shortage returns an error while the daemon is out of file descriptors.
func (d *Daemon) shortage() error {
	if err := d.descriptors.Check(); err != nil {
		return fmt.Errorf("the daemon of node %q is %w", d.config.Name, err)
	}
	return nil
}

// watchDescriptors frees the reserve for listeners that cannot accept, and notices when it can be had again.
func (d *Daemon) watchDescriptors() {
	ticks := time.NewTicker(shortageInterval)
	defer ticks.Stop()
	for {
		select {
		case <-d.stopping:
			return
		case <-ticks.C:
			_ = d.descriptors.Check() // it logs each change
		}
	}
}
