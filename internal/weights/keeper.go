package weights

// One node keeps a version's chain: its origin, while that holds it. This file has what the keeper is asked.

import (
	"context"

	"p2pd/internal/proto"
	"p2pd/internal/weights/fetch"
)

// followQuestion asks for a place in a version's chain.
type followQuestion struct {
	Version uint64
	fetch.Follower
	location
}

// claimQuestion asks a node that has given the asker a place who is to bring some pieces into the asker's site.
type claimQuestion struct {
	Version uint64
	fetch.Claim
}

func (s *Store) answerFollow(_ context.Context, asker string, q followQuestion) ([]string, error) {
	members := s.locations()
	s.mu.Lock()
	defer s.mu.Unlock()
	r, err := s.offered(q.Version)
	if err != nil {
		return nil, err
	}
	if len(q.Held) > len(r.layout.sizes)/8+1 {
		return nil, proto.Errorf(proto.Invalid, "the version has only %d pieces", len(r.layout.sizes))
	}

	r.noteLocation(asker, q.location)
	q.Node = asker
	if s.replicas[q.Base] == nil {
		q.Base = 0
	}
	return r.chain.Join(q.Follower, neighboursOf(asker, withNewcomers(members, r.located))), nil
}

func (s *Store) answerClaim(_ context.Context, asker string, q claimQuestion) (fetch.Answer, error) {
	members := s.locations()
	s.mu.Lock()
	defer s.mu.Unlock()
	r, err := s.offered(q.Version)
	if err != nil {
		return fetch.Answer{}, err
	}

	version := fetch.Version{Pieces: len(r.layout.sizes), Publisher: r.layout.publisher}
	return r.chain.Direct(asker, q.Claim, version, neighboursOf(asker, withNewcomers(members, r.located)))
}

// chooseKeeper takes the origin, or if that has lost the version, the first node that is not still fetching it, or else the first.
func chooseKeeper(holders []holding) (node string) {
	for _, h := range holders {
		if h.Node == h.Origin {
			return h.Node
		}
	}
	for _, h := range holders {
		if !h.Fetching {
			return h.Node
		}
	}
	if len(holders) > 0 {
		return holders[0].Node
	}
	return ""
}
