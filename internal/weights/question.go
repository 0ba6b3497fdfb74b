package weights

// This file has what stores ask each other, and themselves. Pieces do not travel this way: see package fetch.

import (
	"bytes"
	"context"
	"time"

	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/weights/fetch"
)

// none is the answer to a question that only needs to be heard.
type none = struct{}

var (
	reportTopic = peer.Topic[Key, report]{Name: "weights.report", FailFast: true, Idempotent: true}
	learnTopic  = peer.Topic[learnQuestion, none]{Name: "weights.learn", FailFast: true, Idempotent: true}
	followTopic = peer.Topic[followQuestion, []string]{Name: "weights.follow", FailFast: true, Idempotent: true}

	// A claim crosses a path that the fetch itself keeps full, and its failure costs a round.
	claimTopic = peer.Topic[claimQuestion, fetch.Answer]{Name: "weights.claim", Timeout: 10 * time.Second, FailFast: true}

	// A node that adopts must first download the manifest. An abort names the version by its ID.
	adoptTopic = peer.Topic[record, none]{Name: "weights.adopt", Timeout: 30 * time.Second, FailFast: true, Idempotent: true}
	abortTopic = peer.Topic[uint64, none]{Name: "weights.abort", FailFast: true, Idempotent: true}

	// This one does not fail fast: it waits on the control stream, so that its answer marks the moment when links work again.
	catchUpTopic = peer.Topic[catchUpQuestion, none]{Name: "weights.catch-up"}

	draftBlob    = peer.Blob[draftQuestion]{Name: "weights.draft", FailFast: true}
	manifestBlob = peer.Blob[uint64]{Name: "weights.manifest", FailFast: true}
)

type learnQuestion struct {
	Key  Key
	News news
}

type catchUpQuestion struct {
	// Missed says that the asker has committed versions of which the other node may not have heard.
	Missed bool
}

type draftQuestion struct {
	Key Key
	ID  uint64
}

func (s *Store) serveTopics() {
	reportTopic.Serve(s.exchange, s.answerReport)
	learnTopic.Serve(s.exchange, s.answerLearn)
	followTopic.Serve(s.exchange, s.answerFollow)
	claimTopic.Serve(s.exchange, s.answerClaim)
	parentTopic.Serve(s.exchange, s.answerParent)
	loadedTopic.Serve(s.exchange, s.answerLoaded)
	adoptTopic.Serve(s.exchange, s.answerAdopt)
	abortTopic.Serve(s.exchange, s.answerAbort)
	catchUpTopic.Serve(s.exchange, s.answerCatchUp)
	draftBlob.Serve(s.exchange, s.openDraft)
	manifestBlob.Serve(s.exchange, s.openManifest)
}

func (s *Store) answerLearn(_ context.Context, _ string, q learnQuestion) (none, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.learn(q.Key, q.News)
	return none{}, nil
}

func (s *Store) answerAdopt(ctx context.Context, origin string, rec record) (none, error) {
	r, err := s.load(ctx, rec, origin, true)
	if err != nil {
		return none{}, err
	}
	defer s.leave(r)
	return none{}, s.adopt(r)
}

func (s *Store) answerAbort(_ context.Context, _ string, version uint64) (none, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.replicas[version]
	if r != nil && r.hidden {
		r.delete()
		s.sweep(r.Key)
	}
	return none{}, nil
}

func (s *Store) answerCatchUp(_ context.Context, asker string, q catchUpQuestion) (none, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if q.Missed {
		s.catchUp(asker, false)
	}
	return none{}, nil
}

func (s *Store) openDraft(_ string, q draftQuestion) (peer.Content, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d, err := s.wholeDraft(q.Key, q.ID)
	if err != nil {
		return nil, err
	}
	return bytes.NewReader(d.encoded), nil
}

func (s *Store) openManifest(_ string, version uint64) (peer.Content, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r, err := s.offered(version)
	if err != nil {
		return nil, err
	}
	return bytes.NewReader(r.manifest), nil
}

// offered returns the replica of a version that other nodes may fetch. It needs s.mu.
func (s *Store) offered(version uint64) (*replica, error) {
	r := s.replicas[version]
	if r == nil || r.deleted {
		return nil, proto.Errorf(proto.Aborted, "node %q does not hold that version", s.config.Node)
	}
	return r, nil
}
