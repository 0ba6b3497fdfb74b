package daemon

import (
	"context"
	"sync"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/site"
	"p2pd/rendezvous"
)

// probeTimeout allows for a direct dial that fails, and then a relay's handshakes across an ocean.
const probeTimeout = 5 * time.Second

// probed is the outcome of one probe.
type probed struct {
	node   site.Node
	sample site.Sample
	err    error
}

// surveyVicinity makes the probes that the survey asks for, and gossips what it finds, until the daemon stops.
func (d *Daemon) surveyVicinity() {
	var probes sync.WaitGroup
	defer probes.Wait()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	survey := site.NewSurvey(d.config.Name, d.incarnation())
	outcomes := make(chan probed)
	for {
		live, _ := d.cluster.Members()
		node, again := survey.Step(awake.Now(), rendezvous.Locations(live))
		d.cluster.SetVicinity(survey.Vicinity())
		if node != nil {
			probes.Go(func() { d.probe(ctx, *node, outcomes) })
		}

		var due <-chan time.Time
		if !again.IsZero() {
			due = time.After(again.Sub(awake.Now()))
		}
		select {
		case <-d.stopping:
			return
		case p := <-outcomes:
			survey.Record(p.node, p.sample, p.err)
		case <-d.membersLearned:
		case <-due:
		}
	}
}

func (d *Daemon) probe(ctx context.Context, node site.Node, outcomes chan<- probed) {
	bounded, cancel := awake.WithTimeout(ctx, probeTimeout)
	defer cancel()
	roundTrip, queueing, err := d.links.Measure(bounded, node.Name)
	d.config.Log.Debug("measured a round trip", "peer", node.Name, "time", roundTrip, "queueing", queueing, "cause", err)

	select {
	case outcomes <- probed{node, site.Sample{RoundTrip: roundTrip, Queueing: queueing}, err}:
	case <-ctx.Done():
	}
}

// wakeSurvey follows a change of the members, once the links have their addresses.
func (d *Daemon) wakeSurvey() {
	select {
	case d.membersLearned <- struct{}{}:
	default:
	}
}
