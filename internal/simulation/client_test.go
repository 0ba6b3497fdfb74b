package simulation

import (
	"bytes"
	"fmt"
	"math"
	"time"
	"unsafe"

	"p2pd/chunk"
	"p2pd/internal/collective"
	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/trace"
	"p2pd/internal/transfer"
	"p2pd/rendezvous"
)

// client is a trainer, and the daemon's end of its socket.
type client struct {
	world    *world
	node     *node
	rank     int
	up, down pipe
	staging  [2][]byte // for sends, and for receives
	work     []byte
	ops      []*op
	called   uint64 // collectives
	sent     map[int]uint64
	dead     bool // the process
	detached bool // the daemon has noticed

	session *transfer.Session
	regions *region.Table
	claimed *rendezvous.Rank
	place   *transfer.Rank
	calls   *collective.Session
	part    *collective.Rank
	stream  *trace.Stream
	formed  bool
}

type op struct {
	client *client
	id     uint64
	isSend bool
	peer   int
	tag    int64
	seq    uint64
	where  proto.Where
	buffer []byte
	data   []byte // what a send must deliver, or what a receive expects
	call   *call  // if it is a collective, whose input is buffer
	saved  []byte

	copied, answered int64 // tickets

	matched   *op // a receive's send
	cancelled bool
	abandoned bool
	done      bool
	code      proto.Code
}

func (o *op) String() string {
	return fmt.Sprintf("op %d of rank %d (send %v, peer %d, tag %d, %d bytes, %v)", o.id, o.client.rank, o.isSend, o.peer, o.tag, len(o.buffer), o.code)
}

// These are reused, since clearing them would take longer than a run.
var (
	stagings  [maxRanks][2][chunk.MaxSize]byte
	workAreas [maxRanks][proto.WorkSize]byte
)

// A region has the number of its operation, or counts from one of these.
const workRegion, namedRegions = 1 << 33, 1 << 34

func (w *world) addClient(rank, size int) {
	jitter := 10 * time.Microsecond << w.IntN(10)
	c := &client{world: w, node: w.nodes[w.IntN(len(w.nodes))], rank: rank, sent: map[int]uint64{}}
	c.up, c.down = pipe{world: w, jitter: jitter}, pipe{world: w, jitter: jitter}
	c.regions = region.NewTable(math.MaxInt)
	c.session = c.node.engine.Attach(c, c.regions)
	c.calls = c.node.collectives.Attach(c, c.regions)
	c.work = workAreas[rank][:]
	w.must(c.regions.Map(proto.Map{Region: workRegion, Use: proto.UseWork}, c.work, nil))
	for i, use := range []proto.Use{proto.UseSendStaging, proto.UseRecvStaging} {
		c.staging[i] = stagings[rank][i][:]
		w.must(c.regions.Map(proto.Map{Region: 1<<32 + uint64(use), Use: use}, c.staging[i], nil))
		if w.oneIn(2) { // so little is allocated that pipes compete for it
			c.regions.Staging(use).Limit(w.limits.Max * (1 + w.Int64N(6)))
		}
	}
	w.clients = append(w.clients, c)
	w.after(w.within(5*time.Millisecond), func() {
		var err error
		c.claimed, err = c.node.groups.Claim(w.now, rendezvous.Claim{Group: "job", Rank: rank, Size: size, Nonce: fmt.Sprint(rank), At: w.now}, c)
		w.must(err)
	})
}

func (c *client) Placed(epoch uint64, nodes, sites []string) rendezvous.DataPath {
	c.stream = trace.Counting().Open(trace.Track{Group: "job", Epoch: epoch, Rank: c.rank})
	c.place = c.session.Open(c.stream, nodes)
	c.part = c.calls.Open(c.stream, nodes, sites)
	return rendezvous.DataPath{Messages: c.place, Collectives: c.part}
}
func (c *client) Unplaced()               { c.world.violate("nobody dropped out, but rank %d was unplaced", c.rank) }
func (c *client) CutOff(reason string)    { c.Refused(reason) }
func (c *client) Refused(reason string)   { c.world.violate("rank %d was refused: %s", c.rank, reason) }
func (c *client) Formed(uint64)           { c.formed = true }
func (*client) Gone(rendezvous.Departure) {}

// ask sends the daemon a frame, and hear is the reverse.
func (c *client) ask(act func() error) { c.up.carry(0, func() { c.world.must(act()) }) }

func (c *client) hear(id uint64, act func(o *op)) {
	c.down.carry(0, func() {
		if o := c.ops[id]; !c.dead && !o.done {
			act(o)
		}
	})
}

func (c *client) post(o *op) {
	if c.dead {
		return
	}
	o.client, o.id = c, uint64(len(c.ops))
	c.ops = append(c.ops, o)
	if !o.isSend {
		c.postReceive(o)
		return
	}
	c.sent[o.peer]++
	o.seq, o.buffer = c.sent[o.peer], bytes.Clone(o.data)
	f := proto.Send{Op: o.id, Dst: o.peer, Tag: o.tag, Seq: o.seq, Size: int64(len(o.data)), Place: c.placeOf(o)}
	if o.where == proto.Inline {
		f.Data = o.data
	}
	c.ask(func() error { return c.place.Send(f) })
}

// postReceive often names memory for the message that it expects, though another may match it.
func (c *client) postReceive(o *op) {
	f := proto.Recv{Op: o.id, Src: o.peer, Tag: o.tag}
	if len(o.data) > 0 && c.world.oneIn(2) {
		o.buffer = make([]byte, len(o.data))
		f.Size, f.Place = int64(len(o.buffer)), proto.Place{Where: o.where, Region: namedRegions + o.id}
		c.mapIfShared(f.Place, o.buffer)
	}
	c.ask(func() error { return c.place.Recv(f) })
}

func (c *client) mapIfShared(place proto.Place, memory []byte) {
	if place.Where == proto.Shared {
		c.ask(func() error { return c.regions.Map(proto.Map{Region: place.Region}, memory, nil) })
	}
}

func (c *client) placeOf(o *op) proto.Place {
	place := proto.Place{Where: o.where, Region: o.id}
	c.mapIfShared(place, o.buffer)
	return place
}

func (c *client) cancel(o *op) {
	if c.dead || o.client == nil || o.done || o.cancelled {
		return
	}
	o.cancelled = true
	c.ask(func() error {
		f := proto.Cancel{Op: o.id, Code: proto.Cancelled}
		waiting := !c.calls.Cancel(f) && c.session.Cancel(f)
		if waiting && c.world.oneIn(8) { // as if the receiver were out of reach
			o.abandoned = true
			c.world.after(c.world.within(time.Millisecond), func() { c.session.Abandon(o.id) })
		}
		return nil
	})
}

func (c *client) die() {
	if c.dead {
		return
	}
	c.dead = true
	c.ask(func() error {
		c.place.Close("")
		c.part.Close("", "died")
		c.claimed.Leave(c.world.now, "died", false)
		c.session.Detach()
		c.detached = true
		return nil
	})
}

func (c *client) Matched(f proto.Matched) {
	data := bytes.Clone(f.Data)
	c.hear(f.Op, func(o *op) {
		for _, send := range c.world.clients[f.Src].ops {
			if send.isSend && send.peer == c.rank && send.seq == f.Seq {
				o.matched = send
			}
		}
		if f.How == proto.Started {
			c.world.seen["named"]++
			return
		}
		o.buffer = make([]byte, f.Size)
		if f.How == proto.DataInline {
			copy(o.buffer, data)
			c.deliver(o)
			return
		}
		place := c.placeOf(o)
		c.ask(func() error { return c.session.Accept(proto.Accept{Op: o.id, Place: place}) })
	})
}

func (*client) Flush() {}

func (c *client) Stage(id uint64, ticket int64, f proto.Copy) flow.Writer {
	c.hear(id, func(o *op) {
		switch {
		case o.call != nil && f.Drain:
			copy(o.call.out[f.Offset:], c.work[f.Slot:][:f.Length])
		case o.call != nil:
			copy(c.work[f.Slot:][:f.Length], o.buffer[f.Offset:])
		case f.Drain:
			copy(o.buffer[f.Offset:], c.staging[1][f.Slot:][:f.Length])
		default:
			copy(c.staging[0][f.Slot:][:f.Length], o.buffer[f.Offset:])
		}
		o.copied = ticket
		if c.world.oneIn(2) {
			c.answer(o)
		} else { // so that one answer may cover several copies
			c.world.after(c.world.within(c.down.jitter), func() { c.answer(o) })
		}
	})
	return c
}

func (c *client) answer(o *op) {
	if c.dead || o.done || o.answered == o.copied {
		return
	}
	o.answered = o.copied
	copied := proto.Copied{Op: o.id, Ticket: o.copied}
	c.ask(func() error {
		if !c.calls.Copied(copied) {
			c.session.Copied(copied)
		}
		return nil
	})
}

func (*client) Behind() bool { return false }

func (c *client) Arrived(f proto.Arrived) { c.hear(f.Op, c.deliver) }

func (c *client) deliver(o *op) {
	if o.matched == nil || !bytes.Equal(o.buffer, o.matched.data) {
		c.world.violate("%v completed with wrong data", o)
	}
	o.done = true
	c.ask(func() error { return c.session.Delivered(proto.Delivered{Op: o.id}) })
}

func (c *client) Done(f proto.Done) {
	c.hear(f.Op, func(o *op) {
		if o.done, o.code = true, f.Code; o.isSend && f.Code == proto.OK && c.world.receiveOf(o) == nil {
			c.world.violate("%v completed before its receive", o)
		}
	})
}

// receiveOf returns the receive that has every byte of a send, or nil.
func (w *world) receiveOf(send *op) *op {
	for _, o := range w.clients[send.peer].ops {
		if o.matched == send && o.done && o.code == proto.OK {
			return o
		}
	}
	return nil
}

// touch is called whenever a link reads or writes lent memory.
func (w *world) touch(memory []byte) {
	w.touchPiece(memory)
	holds := func(outer []byte) bool {
		return uintptr(unsafe.Pointer(unsafe.SliceData(memory)))-uintptr(unsafe.Pointer(unsafe.SliceData(outer))) < uintptr(len(outer))
	}
	for _, c := range w.clients {
		if c.detached && (holds(c.staging[0]) || holds(c.staging[1]) || holds(c.work)) {
			w.violate("a link touched the staging of rank %d, which is gone", c.rank)
		}
		for _, o := range c.ops {
			if (o.done || c.detached) && len(memory) > 0 && (holds(o.buffer) || o.call != nil && holds(o.call.out)) {
				w.violate("a link touched the buffer of %v after it had ended", o)
			}
		}
	}
}
