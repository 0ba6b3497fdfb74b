package daemon

// This is the daemon as package observe and the probes see it.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"p2pd/internal/collective"
	"p2pd/internal/observe"
	"p2pd/internal/observe/doctor"
	"p2pd/internal/transfer"
	"p2pd/metrics"
	"p2pd/rendezvous"
)

// observed is an observe.Node.
type observed struct{ *Daemon }

func (d observed) Ranks() (ranks []observe.Rank) {
	d.mu.Lock()
	defer d.unlock()
	for s := range d.sessions {
		for _, m := range s.members {
			ranks = append(ranks, m.snapshot())
		}
	}
	return ranks
}

// snapshot needs d.mu.
func (m *member) snapshot() observe.Rank {
	r := observe.Rank{
		Group:   m.claim.Group,
		Rank:    m.claim.Rank,
		Size:    m.claim.Size,
		Client:  m.session.number,
		Claimed: m.claim.At,
		Waiting: m.waiting,
	}
	if m.formed {
		r.Stream = m.stream
		r.Epoch = m.result.Epoch
		r.Nodes = m.result.Nodes
		r.Collectives = m.part.Called()
		r.OwesSince = time.Duration(m.session.owesSince.Load())
	}
	return r
}

func (m *member) waiting() []string {
	d := m.session.daemon
	d.mu.Lock()
	defer d.unlock()
	switch {
	case m.session.members[m.op] != m: // It has left since its snapshot.
		return nil
	case !m.formed:
		return []string{m.awaited()}
	}
	now := d.observer.Tracker.Now()
	return append(m.part.Waiting(now), m.rank.Waiting(now)...)
}

func (d observed) Usage() observe.Usage {
	d.mu.Lock()
	defer d.unlock()
	return observe.Usage{
		Clients:        d.clients,
		RefusedClients: d.refused.Load(),
		Memory: []metrics.Memory{
			{Pool: "transfers", Used: int64(d.engine.Stored()), Limit: transfer.MaxStore},
			{Pool: "collectives", Used: int64(d.collectives.Stored()), Limit: collective.MaxStore},
		},
	}
}

func (d observed) SharesGroup(node string) bool {
	d.mu.Lock()
	defer d.unlock()
	return d.groups.SharesGroup(node)
}

func (d observed) Shortage() error { return d.shortage() }

func (d observed) Problems() []string {
	d.mu.Lock()
	defer d.unlock()
	return d.reachProblems()
}

// reachProblems lists a shortage of descriptors, seeds that cannot be joined, and nodes that matter and do not answer. It needs d.mu.
func (d *Daemon) reachProblems() (problems []string) {
	if err := d.shortage(); err != nil {
		problems = append(problems, err.Error())
	}
	for _, err := range d.cluster.Problems() {
		problems = append(problems, err.Error())
	}

	live, lost := d.cluster.Members()
	lost = slices.DeleteFunc(lost, func(m rendezvous.Member) bool { return !d.groups.SharesGroup(m.Name) })
	for _, m := range slices.Concat(live, lost) {
		if err := cmp.Or(d.groups.Restarting(m.Name), d.links.Unreachable(m.Name)); err != nil {
			problems = append(problems, fmt.Sprintf("node %q is %v", m.Name, err))
		}
	}
	return problems
}

func (d observed) Patient() doctor.Patient {
	patient := d.config.Patient()
	patient.LinkPort, patient.GossipPort, patient.HTTPPort = d.Ports()
	if keys := d.newKeys.Load(); keys != nil {
		patient.Keys = *keys
	}
	if d.config.Private {
		patient.KeyFile = "" // The job hands the key over, and keeps no file.
	}
	return patient
}

// Patient returns the settings that the doctor's checks depend on.
func (c Config) Patient() doctor.Patient {
	return doctor.Patient{
		Name: c.Name, Cluster: c.Cluster, Keys: c.Keys, KeyFile: c.KeyFile, Seeds: c.Seeds,
		Bind: c.Bind, LinkPort: c.LinkPort, GossipPort: c.GossipPort, HTTPPort: c.HTTPPort,
		Interfaces: c.Interfaces, Transports: c.Transports, Links: c.Links,
	}
}

// Healthy is the check behind /healthz. It takes the lock, so it does not return while the daemon is stuck.
func (d *Daemon) Healthy() error {
	d.mu.Lock()
	defer d.unlock()
	if d.stopped() {
		return errStopping
	}
	return nil
}

// ready is true of the first node of a cluster, alone, but not of nodes that came later with another key.
func (d *Daemon) ready() error {
	if err := cmp.Or(d.shortage(), d.cluster.Disputed()); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.unlock()
	if d.groups.Draining() || d.stopped() {
		return errStopping
	}
	return nil
}
