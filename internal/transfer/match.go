package transfer

import (
	"container/list"

	"p2pd/internal/proto"
)

// matcher pairs offers with receives: the oldest of each that fit, in constant time.
type matcher struct {
	offers queues[*offer] // each stands under its source and under AnySource
	recvs  queues[*recv]
}

type envelope struct {
	src int
	tag int64
}

// queues is a queue per envelope.
type queues[T any] map[envelope]*list.List

type position struct {
	envelope
	entry *list.Element
}

func (qs *queues[T]) join(key envelope, v T) position {
	if *qs == nil {
		*qs = queues[T]{}
	}
	queue := (*qs)[key]
	if queue == nil {
		queue = list.New()
		(*qs)[key] = queue
	}
	return position{key, queue.PushBack(v)}
}

func (qs *queues[T]) leave(p *position) {
	if p.entry == nil {
		return
	}
	queue := (*qs)[p.envelope]
	queue.Remove(p.entry)
	if queue.Len() == 0 {
		delete(*qs, p.envelope)
	}
	p.entry = nil
}

func (qs *queues[T]) first(key envelope) (v T) {
	if queue := (*qs)[key]; queue != nil {
		v, _ = queue.Front().Value.(T)
	}
	return v
}

// recvFor returns the oldest waiting receive that a message would fit, or nil.
func (m *matcher) recvFor(src int, tag int64) *recv {
	exact, wild := m.recvs.first(envelope{src, tag}), m.recvs.first(envelope{proto.AnySource, tag})
	if exact == nil || wild != nil && wild.order < exact.order {
		return wild
	}
	return exact
}

func (m *matcher) addOffer(o *offer) {
	o.bySource = m.offers.join(envelope{o.src, o.tag}, o)
	o.byTag = m.offers.join(envelope{proto.AnySource, o.tag}, o)
}

func (m *matcher) removeOffer(o *offer) {
	m.offers.leave(&o.bySource)
	m.offers.leave(&o.byTag)
}
