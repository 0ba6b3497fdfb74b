package rendezvous

import (
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/memberlist"

	"p2pd/internal/awake"
	"p2pd/internal/wire"
)

// refutationTime is what memberlist gives a suspect in a small cluster.
const refutationTime = 4 * time.Second

// delegate is what memberlist calls, mostly under its own lock.
type delegate struct{ c *Cluster }

func (d delegate) NodeMeta(int) []byte {
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	return d.c.self.meta()
}

func (delegate) NotifyMsg([]byte)                {}
func (delegate) GetBroadcasts(int, int) [][]byte { return nil }

// AckPayload lets whoever pings this node see that it has restarted, and what its clock shows.
func (d delegate) AckPayload() []byte {
	return wire.Writer(nil).U64(d.c.config.Incarnation).I64(time.Now().UnixMilli())
}

func (d delegate) NotifyPingComplete(node *memberlist.Node, _ time.Duration, payload []byte) {
	r := wire.NewReader(payload)
	incarnation, clock := r.U64(), time.UnixMilli(r.I64())
	if r.Err() != nil { // an older node sends nothing
		return
	}

	d.c.mu.Lock()
	m, live := d.c.live[node.Name]
	if live {
		m.clock, m.clockRead = clock, time.Now()
		d.c.live[node.Name] = m
	}
	d.c.mu.Unlock()
	if !live || incarnation == m.Incarnation || len(m.Addresses) == 0 {
		return
	}
	select {
	case d.c.restarted <- m:
	default: // the next ping finds it again
	}
}

func (d delegate) NotifyUpdate(node *memberlist.Node) { d.NotifyJoin(node) }

func (d delegate) NotifyJoin(node *memberlist.Node) {
	m, err := parseMember(node.Name, node.Meta)
	if err != nil {
		d.c.warnings.Warn("ignored a member", "cause", err)
		return
	}
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	before, known := d.c.live[m.Name]
	if !known && m.Name != d.c.config.Node {
		d.c.config.Log.Info("node joined", "node", m.Name)
	}
	if !known || m.Incarnation != before.Incarnation || !slices.Equal(m.Addresses, before.Addresses) {
		delete(d.c.routes.byNode, m.Name)
	}
	m.clock, m.clockRead = before.clock, before.clockRead
	d.c.live[m.Name] = m
	d.c.noteMember(m)
	delete(d.c.lost, m.Name)
	delete(d.c.verdicts, m.Name)
	d.c.notify()
}

// NotifyLeave holds back a verdict that closely follows a pause of this process. memberlist's timers run on
// through a pause, so the node may have had no time to refute it.
func (d delegate) NotifyLeave(node *memberlist.Node) {
	c, name := d.c, node.Name
	c.mu.Lock()
	defer c.mu.Unlock()
	wait := refutationTime - awake.SincePause()
	if wait <= 0 {
		c.lose(name)
		return
	}
	var verdict *awake.Timer
	verdict = awake.AfterFunc(wait, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.verdicts[name] == verdict && c.ctx.Err() == nil {
			c.lose(name)
		}
	})
	c.verdicts[name] = verdict
}

// lose needs c.mu.
func (c *Cluster) lose(name string) {
	delete(c.verdicts, name)
	m, known := c.live[name]
	if !known || name == c.config.Node {
		return
	}
	c.config.Log.Info("node left or was lost", "node", name)
	delete(c.live, name)
	c.lost[name] = lostMember{m, awake.Now()}
	c.notify()
}

// Write takes memberlist's log, which is the only place where it reports a stranger.
func (d delegate) Write(line []byte) (int, error) {
	text := strings.TrimSpace(string(line))
	if mismatch := explainGossip(text); mismatch != nil && strings.Contains(text, "from=") {
		_, from, _ := strings.Cut(text, "from=")
		d.c.refused.Add(1)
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
