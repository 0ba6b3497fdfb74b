package transfer

import (
	"container/list"

	"p2pd/internal/proto"
)

// matcher pairs offers with receives: the oldest of each that fit, in constant time.
type matcher struct {
	offers lines[*offer] // each stands under its source and under AnySource
	recvs  lines[*recv]
}

type envelope struct {
	src int
	tag int64
}

// lines is a queue per envelope.
type lines[T any] map[envelope]*list.List

type place struct {
	envelope
	entry *list.Element
}

func (ls *lines[T]) join(key envelope, v T) place {
	if *ls == nil {
		*ls = lines[T]{}
	}
	line := (*ls)[key]
	if line == nil {
		line = list.New()
		(*ls)[key] = line
	}
	return place{key, line.PushBack(v)}
}

func (ls *lines[T]) leave(p *place) {
	if p.entry == nil {
		return
	}
	line := (*ls)[p.envelope]
	if line.Remove(p.entry); line.Len() == 0 {
		delete(*ls, p.envelope)
	}
	p.entry = nil
}

func (ls *lines[T]) first(key envelope) (v T) {
	if line := (*ls)[key]; line != nil {
		v, _ = line.Front().Value.(T)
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
