package daemon

import (
	"context"
	"sync/atomic"

	"p2pd/internal/observe/doctor"
	"p2pd/internal/proto"
)

// checkup is the daemon's state for `p2pd doctor`. It needs no lock.
type checkup struct {
	running atomic.Bool
	newKeys atomic.Pointer[[][]byte] // those of the last SetKeys
}

// Patient returns the settings that the doctor's checks depend on.
func (c Config) Patient() doctor.Patient {
	return doctor.Patient{
		Name: c.Name, Cluster: c.Cluster, Keys: c.Keys, KeyFile: c.KeyFile, Seeds: c.Seeds,
		Bind: c.Bind, LinkPort: c.LinkPort, GossipPort: c.GossipPort, HTTPPort: c.HTTPPort,
		Interfaces: c.Interfaces, Transports: c.Transports, Links: c.Links,
	}
}

func (d *Daemon) checkUp(ctx context.Context) (any, error) {
	if err := d.shortage(); err != nil { // the probes would blame the peers for it
		return nil, proto.Errorf(proto.Failed, "%v", err)
	}
	if !d.checkup.running.CompareAndSwap(false, true) {
		return nil, proto.Errorf(proto.Limit, "another check is running on node %q: try again in %v", d.config.Name, doctor.TimeLimit)
	}
	defer d.checkup.running.Store(false)
	patient := d.config.Patient()
	patient.Running = true
	patient.LinkPort, patient.GossipPort, patient.HTTPPort = d.Ports()
	patient.Live, patient.Lost = d.cluster.Members()
	if keys := d.checkup.newKeys.Load(); keys != nil {
		patient.Keys = *keys
	}
	if d.config.Private {
		patient.KeyFile = "" // the job hands the key over, and keeps no file
	}
	return doctor.Examine(ctx, patient), nil
}
