package simulation

// Daemons that can end and start again, for restarts_test.go. Their links lose nothing while both ends run,
// since links_test.go covers that, and everything when one does not.

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"p2pd/internal/collective"
	"p2pd/internal/flow"
	"p2pd/internal/stripe"
	"p2pd/internal/trace"
	"p2pd/internal/transfer"
	"p2pd/rendezvous"
)

const (
	grace       = 5 * time.Second
	restartWait = 10 * time.Second
	redial      = 50 * time.Millisecond
)

// host is a node over all its runs.
type host struct {
	name   string
	site   string
	runs   uint64
	daemon *daemon // the last, which may have ended
}

// daemon is one run of a node. It is the network of its flows, and the runtime of its collectives.
type daemon struct {
	job         *job
	host        *host
	incarnation uint64
	flows       *flow.Layer
	engine      *transfer.Engine
	collectives *collective.Engine
	groups      *rendezvous.Groups
	conns       map[string]*conn
	sessions    []*session

	ended   bool
	lingers time.Time // until when what it had sent may still arrive
}

// conn is one end of the links between two daemons. Once the far end has gone, it fails when it is next used.
type conn struct {
	from     *daemon
	to       *host
	far      *conn
	queue    [][]byte // nil is a heartbeat
	pumping  bool
	stalled  time.Time
	watched  bool
	put      map[stripe.Key]*stripe.Chunk
	expected map[stripe.Key][]byte
}

func (j *job) boot(h *host) {
	h.runs++
	if h.daemon != nil {
		h.daemon.lingers = time.Time{}
	}
	d := &daemon{job: j, host: h, incarnation: h.runs << 32, conns: map[string]*conn{}}
	d.flows = flow.New(d, j.flowLimits, d.incarnation)
	d.engine = transfer.New(d.flows, j.limits)
	d.collectives = collective.New(d.flows, trace.Counting(), d, j.isNear)
	config := rendezvous.GroupsConfig{Node: h.name, Site: h.site, Incarnation: d.incarnation, Grace: grace, RestartWait: restartWait}
	d.groups = rendezvous.NewGroups(j.now, config, daemonGroups{d})
	h.daemon = d
}

func (j *job) gossip() {
	var members []rendezvous.Member
	for _, h := range j.hosts {
		members = append(members, rendezvous.Member{Name: h.name, Incarnation: h.daemon.incarnation})
	}
	for _, h := range j.hosts {
		if !h.daemon.ended {
			h.daemon.groups.SetMembers(j.now, members, nil)
		}
	}
}

// crash ends the daemon as SIGKILL does. The last of what it said to peers and clients is lost.
func (d *daemon) crash() {
	d.job.seen["crash"]++
	d.end(d.job.within(d.job.latency))
	for _, s := range d.sessions {
		s.crashed = true
		s.hangUp()
	}
}

// drain ends the daemon as SIGTERM does, and then calls next.
func (d *daemon) drain(next func()) {
	j := d.job
	if !d.groups.Drain(j.now) {
		d.After(5*time.Millisecond, func() { d.drain(next) })
		return
	}

	j.seen["drain"]++
	d.groups.Part()
	d.end(time.Second)
	for _, s := range d.sessions {
		s.Flush()
		s.hangUp()
	}
	j.after(10*j.latency, next)
}

func (d *daemon) end(linger time.Duration) {
	j := d.job
	d.ended = true
	d.lingers = j.now.Add(linger)
	for _, h := range j.hosts {
		if c := h.daemon.conns[d.host.name]; c != nil {
			j.after(j.within(time.Second), c.heartbeat)
		}
	}
}

func (d *daemon) Go(work func()) { d.After(d.job.within(time.Millisecond), work) }

func (d *daemon) After(delay time.Duration, f func()) {
	d.job.after(delay, func() {
		if !d.ended {
			f()
		}
	})
}

func (d *daemon) conn(node string) *conn {
	if d.conns[node] == nil {
		d.conns[node] = &conn{from: d, to: d.job.byName[node], put: map[stripe.Key]*stripe.Chunk{}, expected: map[stripe.Key][]byte{}}
	}
	return d.conns[node]
}

func (d *daemon) Send(to string, msg []byte)               { d.conn(to).push(append([]byte{}, msg...)) }
func (d *daemon) Recall(to string, key stripe.Key)         { delete(d.conn(to).put, key) }
func (d *daemon) Expect(to string, k stripe.Key, m []byte) { d.conn(to).expected[k] = m }
func (d *daemon) Revoke(to string, key stripe.Key)         { delete(d.conn(to).expected, key) }
func (*daemon) Flush(string)                               {}
func (d *daemon) Width(string) int                         { return 1 + d.job.IntN(4) }
func (*daemon) Window(_ string, size int64) int64          { return 4 * size }
func (*daemon) InFlight(string) int64                      { return 0 }
func (*daemon) BandwidthDelay(string) int64                { return 0 }
func (*daemon) Backlog(string) int                         { return 0 }

func (d *daemon) Unreachable(node string) error {
	c := d.conns[node]
	if c != nil && !c.stalled.IsZero() && d.job.now.Sub(c.stalled) > time.Second {
		return syscall.ECONNREFUSED
	}
	return nil
}

func (d *daemon) Put(to string, chunk stripe.Chunk) {
	c := d.conn(to)
	c.put[chunk.Key] = &chunk
	d.After(d.job.within(2*d.job.latency), func() { c.carry(&chunk) })
}

type daemonGroups struct{ *daemon }

func (d daemonGroups) Send(to string, msg []byte) { d.conn(to).push(append([]byte{forGroups}, msg...)) }
func (daemonGroups) Open(string)                  {}

func (d daemonGroups) Incarnation(node string) uint64 {
	c := d.conns[node]
	if c == nil || c.far == nil {
		return 0
	}
	return c.far.from.incarnation
}

func (d daemonGroups) Watch(node string, on bool) {
	c := d.conn(node)
	c.watched = on
	d.After(d.job.within(time.Second), c.heartbeat)
}

func (d daemonGroups) Wake(at time.Time) {
	d.After(at.Sub(d.job.now), func() { d.groups.Tick(d.job.now) })
}

func (c *conn) isCurrent() bool { return c.from.conns[c.to.name] == c }

func (c *conn) heartbeat() {
	if c.watched && !c.from.ended {
		c.push(nil)
	}
}

func (c *conn) push(msg []byte) {
	c.queue = append(c.queue, msg)
	if !c.pumping {
		c.pumping = true
		c.from.job.after(c.from.job.within(c.from.job.latency), c.pump)
	}
}

func (c *conn) pump() {
	d, j := c.from, c.from.job
	if !c.isCurrent() || d.ended && j.now.After(d.lingers) {
		return
	}
	if c.to.daemon.ended {
		c.stall()
		return
	}
	c.stalled = time.Time{}
	if !c.shakeHands() {
		return
	}

	for count := 1 + j.IntN(len(c.queue)); count > 0; count-- {
		msg := c.queue[0]
		c.queue = c.queue[1:]
		c.to.daemon.deliver(d.host.name, msg)
	}
	c.pumping = len(c.queue) > 0
	if c.pumping {
		j.after(j.within(j.latency), c.pump)
	}
}

func (d *daemon) deliver(from string, msg []byte) {
	var err error
	switch {
	case msg == nil:
	case msg[0] == flow.Service:
		err = d.flows.Message(from, msg[1:])
	default:
		err = d.groups.Message(d.job.now, from, msg[1:])
	}
	if err != nil {
		d.job.must(fmt.Errorf("%s to %s: %w", from, d.host.name, err))
	}
}

func (c *conn) stall() {
	j := c.from.job
	if c.stalled.IsZero() {
		c.stalled = j.now
	}
	if j.now.Sub(c.stalled) > grace {
		c.fail(false)
	} else {
		j.after(redial, c.pump)
	}
}

func (c *conn) shakeHands() bool {
	far, name := c.to.daemon, c.from.host.name
	old := far.conns[name]
	if c.far != nil && c.far != old {
		c.fail(c.far.from != far)
		return false
	}
	if old != nil && old.far != nil && old.far != c {
		old.fail(old.far.from != c.from)
	}
	c.far = far.conn(name)
	c.far.far = c
	return true
}

func (c *conn) fail(restarted bool) {
	d, cause := c.from, errors.New("out of reach")
	delete(d.conns, c.to.name)
	if d.ended {
		return
	}
	d.groups.Down(d.job.now, c.to.name, cause, restarted)
	d.collectives.Down(c.to.name, cause)
	d.flows.Down(c.to.name, cause)
}

// carry delivers a chunk, in no order with messages or other chunks.
func (c *conn) carry(chunk *stripe.Chunk) {
	d, key := c.from, chunk.Key
	if !c.isCurrent() || c.put[key] != chunk {
		return
	}
	if c.far == nil || c.far.from.ended || !c.far.isCurrent() {
		c.push(nil)
		d.After(redial, func() { c.carry(chunk) })
		return
	}

	far, wanted := c.far.from, false
	if _, expected := c.far.expected[key]; !expected {
		wanted = far.flows.Arriving(d.host.name, key, len(chunk.Data))
	}
	memory, lands := c.far.expected[key]
	if lands {
		delete(c.far.expected, key)
		copy(memory, chunk.Data)
		far.flows.Landed(d.host.name, key)
	}

	d.After(d.job.within(d.job.latency), func() {
		if !c.isCurrent() || c.put[key] != chunk {
			return
		}
		delete(c.put, key)
		if wanted && !lands {
			d.flows.Refused(c.to.name, key)
		} else {
			d.flows.Sent(c.to.name, key)
		}
	})
}
