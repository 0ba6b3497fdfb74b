package daemon

// This file runs the groups' state machine: it is given the links and a clock, and drained before a restart.

import (
	"context"
	"errors"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
	"p2pd/rendezvous"
)

// drainPoll is how often a draining daemon looks whether its groups are at rest.
const drainPoll = 5 * time.Millisecond

var errRestarting = errors.New("the daemon is restarting")

// groupNetwork is the groups' way out. Daemon.mu guards it.
type groupNetwork struct {
	*Daemon
	tick *awake.Timer
}

func (d *Daemon) newGroups() *rendezvous.Groups {
	config := rendezvous.GroupsConfig{Node: d.config.Name, Incarnation: d.incarnation, Grace: d.config.Grace, RestartWait: d.config.RestartWait}
	return rendezvous.NewGroups(awake.Now(), config, &groupNetwork{Daemon: d})
}

func (n *groupNetwork) Send(node string, msg []byte)  { n.tell(node, forGroups, msg) }
func (n *groupNetwork) Watch(node string, on bool)    { n.links.Watch(node, on) }
func (n *groupNetwork) Open(node string)              { n.links.Open(node) }
func (n *groupNetwork) Unreachable(node string) error { return n.links.Unreachable(node) }

func (n *groupNetwork) Wake(at time.Time) {
	delay := at.Sub(awake.Now())
	if n.tick != nil {
		n.tick.Reset(delay)
		return
	}
	n.tick = n.after(delay, func() {
		if !n.stopped() {
			n.groups.Tick(awake.Now())
		}
	})
}

// Drain is Close for a daemon that will be back: its clients and its peers wait for that, and their groups go on.
// Operations that have begun get until ctx ends to finish. It returns how many groups had some that did not.
func (d *Daemon) Drain(ctx context.Context) (unfinished int) {
	defer d.Close()
	if d.config.Private || d.config.RestartWait == 0 {
		return 0
	}
	d.socket.listener.Close()

	polls := time.Tick(drainPoll)
	for {
		d.mu.Lock()
		d.groups.Drain(awake.Now())
		unfinished = d.groups.Unfinished()
		if unfinished == 0 || ctx.Err() != nil {
			d.handBack()
			d.unlock()
			return unfinished
		}
		d.unlock()

		select {
		case <-polls:
		case <-ctx.Done():
		}
	}
}

// handBack is the last that clients and peers hear. What is left ends as the sessions do, but only here.
func (d *Daemon) handBack() {
	for s := range d.sessions {
		parting := proto.Parting{WaitMilliseconds: d.config.RestartWait.Milliseconds()}
		for _, m := range s.members {
			m.noteIn(&parting)
		}
		queue(s, parting)
		s.interrupt(errRestarting)
	}
	d.silent = true
}
