package link

import (
	"context"
	"encoding/binary"
	"io"
	"time"
)

// maxSampledBundles bounds the system calls that one measurement costs a busy node.
const maxSampledBundles = 8

// Measure returns the round trip to a node, over the path that a link would take. It keeps no connection and opens no bundle.
// Where TCP runs from end to end the figure is the kernel's, to which busy processors add nothing.
//
// Full queues do add to it. So it also returns the delay that the two nodes' transfers are meeting in queues just now.
func (e *Endpoint) Measure(ctx context.Context, node string) (roundTrip, queueing time.Duration, err error) {
	ctx, cancel := e.untilClose(ctx)
	defer cancel()
	c, err := e.open(ctx, node, e.introduceFor(forCheck), relayedTier)
	if err != nil {
		return 0, 0, err
	}
	defer c.Close()
	disarm := context.AfterFunc(ctx, func() { c.Close() })
	defer disarm()

	var word [4]byte
	_, err = io.ReadFull(c, word[:])
	if err != nil {
		return 0, 0, err
	}
	theirs := time.Duration(binary.LittleEndian.Uint32(word[:])) * time.Microsecond
	return c.describe().minRTT, theirs + e.queueing(), nil
}

// answerCheck is the other end of Measure.
func (e *Endpoint) answerCheck(c *tlsConn) {
	word := binary.LittleEndian.AppendUint32(nil, uint32(e.queueing().Microseconds()))
	_ = writeFrame(c, word) // A dialler that only wanted to know that it can connect has gone.
	c.Close()
}

// queueing returns the most by which a busy bundle's round trips are now above its shortest.
func (e *Endpoint) queueing() (most time.Duration) {
	var busy [][]conn
	e.eachBundle(func(b *bundle) {
		moving := b.scheduler.Len() > 0 || b.landing.Len() > 0
		if !moving || len(b.links) == 0 || len(busy) == maxSampledBundles {
			return
		}
		var conns []conn
		for _, l := range b.links {
			conns = append(conns, l.conn)
		}
		busy = append(busy, conns)
	})

	for _, conns := range busy {
		shortest, longest := conns[0].describe().minRTT, time.Duration(0)
		for _, c := range conns {
			info := c.describe()
			shortest, longest = min(shortest, info.minRTT), max(longest, info.rtt)
		}
		most = max(most, longest-shortest)
	}
	return most
}
