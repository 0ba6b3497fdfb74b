package rendezvous

import (
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/hashicorp/memberlist"
)

// delegate is what memberlist calls, mostly under its own lock.
type delegate struct{ c *Cluster }

func (d delegate) NodeMeta(int) []byte {
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	return d.c.self.meta()
}

func (delegate) NotifyMsg([]byte)                {}
func (delegate) GetBroadcasts(int, int) [][]byte { return nil }
func (delegate) LocalState(bool) []byte          { return nil }
func (delegate) MergeRemoteState([]byte, bool)   {}

func (d delegate) NotifyUpdate(node *memberlist.Node) { d.NotifyJoin(node) }

func (d delegate) NotifyJoin(node *memberlist.Node) {
	m, err := parseMember(node.Name, node.Meta)
	if err != nil {
		d.c.warnings.Warn("ignored a member", "cause", err)
		return
	}
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	if _, known := d.c.live[m.Name]; !known && m.Name != d.c.config.Node {
		d.c.config.Log.Info("node joined", "node", m.Name)
	}
	d.c.live[m.Name] = m
	delete(d.c.lost, m.Name)
	d.c.notify()
}

func (d delegate) NotifyLeave(node *memberlist.Node) {
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	if m, known := d.c.live[node.Name]; known && m.Name != d.c.config.Node {
		d.c.config.Log.Info("node left or was lost", "node", m.Name)
		delete(d.c.live, m.Name)
		d.c.lost[m.Name] = lostMember{m, time.Now()}
		d.c.notify()
	}
}

// NotifyConflict also fires for this node's own earlier run at another address, so the other is asked whether it is alive.
func (d delegate) NotifyConflict(_, other *memberlist.Node) {
	c := d.c
	rival, err := parseMember(other.Name, other.Meta)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil || rival.Name != c.config.Node || c.checkingName || c.ctx.Err() != nil {
		return
	}
	c.checkingName = true
	address := &net.UDPAddr{IP: other.Addr, Port: int(other.Port)}
	c.workers.Go(func() {
		<-c.started
		_, silent := c.list.Ping(rival.Name, address)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.checkingName = false
		switch {
		case silent != nil:
		case rival.Incarnation > c.config.Incarnation:
			c.warnings.Warn("a node that started later has this node's name, and will stop", "address", address.String())
		case len(c.failed) == 0:
			c.failed <- fmt.Errorf("a live node at %v is named %q already: give this one another --name", address, rival.Name)
		}
	})
}

// Write takes memberlist's log, which is the only place where it reports a stranger.
func (d delegate) Write(line []byte) (int, error) {
	text := strings.TrimSpace(string(line))
	if mismatch := explainGossip(text); mismatch != nil && strings.Contains(text, "from=") {
		_, from, _ := strings.Cut(text, "from=")
		d.c.warnings.Warn("refused gossip", "from", from, "cause", mismatch)
	} else {
		d.c.config.Log.Debug(text)
	}
	return len(line), nil
}

func explainGossip(text string) error {
	switch {
	case strings.Contains(strings.ToLower(text), "no installed keys could decrypt"):
		return ErrWrongKey
	case strings.Contains(text, `unacceptable label "p2pd:`):
		return errWrongCluster
	}
	return nil
}
