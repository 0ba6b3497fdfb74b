package flow

import (
	"sync"

	"p2pd/internal/stripe"
	"p2pd/internal/wire"
)

// peer is the flows between this node and one other.
type peer struct {
	name    string
	network Network
	spare   budget // for unannounced

	// mu guards what follows. Flows are numbered and their frames queued under it, so offers leave in the order of their numbers.
	mu        sync.Mutex
	ins       map[uint64]*In
	outs      map[uint64]*Out
	scratch   wire.Writer
	forgotten bool

	// announced is the last offer that has been handled. A chunk of a later flow has overtaken its offer,
	// and is kept in unannounced. One of an earlier flow that is not open is a late copy.
	announced   uint64
	unannounced map[uint64]arrivals
}

func (l *Layer) peer(node string) *peer {
	entry, found := l.peers.Load(node)
	if !found {
		entry, _ = l.peers.LoadOrStore(node, &peer{
			name: node, network: l.network, spare: budget{limit: l.limits.UnannouncedSpare, parent: &l.spare},
			ins: map[uint64]*In{}, outs: map[uint64]*Out{}, unannounced: map[uint64]arrivals{},
		})
	}
	p, _ := entry.(*peer)
	return p
}

func (l *Layer) lockPeer(node string) *peer {
	for {
		p := l.peer(node)
		p.mu.Lock()
		if !p.forgotten {
			return p
		}
		p.mu.Unlock()
	}
}

// Flush implements Writer.
func (p *peer) Flush() { p.network.Flush(p.name) }

// send needs p.mu.
func (p *peer) send(f frame) {
	encoded := f.append(p.scratch[:0].U8(Service))
	p.network.Send(p.name, encoded)
	if cap(encoded) <= keptScratch {
		p.scratch = encoded
	}
}

// announce follows the handling of an offer. It drops the chunks that nobody has taken.
func (p *peer) announce(offered uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropUnannounced(offered)
	if p.announced == 0 {
		// The offers of any earlier flows were lost with the last links.
		for flow := range p.unannounced {
			if flow < offered {
				p.dropUnannounced(flow)
			}
		}
	}
	p.announced = offered
}

// arrivingUnannounced needs p.mu.
func (p *peer) arrivingUnannounced(key stripe.Key, length int) (wanted bool) {
	if requested(key.Flow) || key.Flow <= p.announced {
		return false
	}
	chunks := p.unannounced[key.Flow]
	wanted = chunks.catch(p, &p.spare, key, length)
	if len(chunks) > 0 {
		p.unannounced[key.Flow] = chunks
	}
	return wanted
}

// dropUnannounced needs p.mu.
func (p *peer) dropUnannounced(flow uint64) {
	p.unannounced[flow].dropAll(p, flow)
	delete(p.unannounced, flow)
}
