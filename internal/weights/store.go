// Package weights keeps named, immutable versions of sets of tensors in memory, and moves them between nodes.
//
// A version's life, a file each:
//
//	draft.go        each publishing rank writes its tensors or shards into its own node's memory
//	commit.go       one node joins the drafts into a manifest, numbers it, and tells every node
//	newest.go       before that, and before a fetch, the node asks the others which version is the newest
//	open.go         a worker waits for a version, and for the pieces of it that it needs
//	pull.go         its node finds where they are
//	reservation.go  it has the publishers keep the version meanwhile
//	chain.go        it takes its place among the nodes that fetch
//	pass.go         it asks for them, and verifies each
//	feed.go         a node that has a piece, or gets it, sends it on, or its difference from the version before
//	view.go         the worker reads whole tensors, however they were sharded
//	retention.go    it is let go
//
// No node is in charge of a name, and nothing is on disk.
package weights

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"p2pd/internal/proto"
	"p2pd/internal/stripe"
)

const (
	// MaxKeep is the largest Config.Keep.
	MaxKeep = 64
	// maxName is in bytes.
	maxName = 256
)

// Config holds the store's bounds.
type Config struct {
	Node string
	// Limit is in bytes. Keep is how many versions of a name the node holds, and Age for how long one that nobody uses.
	Limit int64
	Keep  int
	Age   time.Duration
	// Grace is how long a fetch waits for a node that has pieces and is out of reach.
	Grace time.Duration
}

// Network reaches the stores of other nodes. All but the first five methods are those of link.Endpoint, and never call back.
type Network interface {
	// Members returns the live nodes, this one included, and those that gossip has lost.
	Members() (live, lost []string)
	// Unmet is for a node that has met no other. It returns why there may be some all the same, or nil.
	Unmet() error
	// LatestClock returns the latest time that the clock of any of these nodes is known to show, or the zero time.
	LatestClock(nodes []string) time.Time
	// Private reports whether the nodes are a job's own.
	Private() bool
	// Ask reaches a node's Answer, and waits.
	Ask(ctx context.Context, patience time.Duration, node string, question, answer any) (bulk []byte, err error)

	Send(node string, msg []byte)
	Put(node string, c stripe.Chunk)
	Recall(node string, key stripe.Key)
	Expect(node string, key stripe.Key, memory []byte)
	Revoke(node string, key stripe.Key)
	Unreachable(node string) error
}

// Store is one node's. It is safe for concurrent use.
type Store struct {
	config  Config
	network Network
	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup
	shared  singleflight.Group // so that a node's workers ask the cluster once

	// mu guards what follows, and all replicas, shelves and feeds. Payload bytes never move under it, and it is never held across a wait.
	mu         sync.Mutex
	used       int64
	drafts     map[uint64]*Draft
	shelves    map[Key]*shelf
	replicas   map[uint64]*replica // by their record's ID
	named      map[Key][]*replica  // newest first
	feeds      map[feedID]*feed
	sources    map[uint64]*source // by transfer
	learned    chan struct{}      // closed, and replaced, when a shelf's records have changed
	company    map[string]bool    // the nodes that answered when last a majority did; nil until then
	lastNumber int64
	transfers  uint64
	answering  int
}

// New returns an empty store.
func New(config Config, network Network) *Store {
	s := &Store{
		config: config, network: network, learned: make(chan struct{}), transfers: firstTransfer + uint64(time.Now().UnixMicro()),
		drafts: map[uint64]*Draft{}, shelves: map[Key]*shelf{}, replicas: map[uint64]*replica{}, named: map[Key][]*replica{},
		feeds: map[feedID]*feed{}, sources: map[uint64]*source{},
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.workers.Go(s.tidy)
	return s
}

// Close frees everything, and waits. Every draft and view must have been released.
func (s *Store) Close() {
	s.mu.Lock()
	s.cancel()
	s.mu.Unlock()
	s.workers.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.replicas {
		s.free(r)
	}
}

// spawn needs s.mu. It reports false once the store is closing.
func (s *Store) spawn(work func()) bool {
	if s.ctx.Err() != nil {
		return false
	}
	s.workers.Go(work)
	return true
}

// detached runs work for as long as it takes, and waits for it only until ctx ends. Calls with one key share one run.
func detached[T any](ctx context.Context, s *Store, key string, work func() (T, error)) (T, error) {
	var none T
	outcome := make(chan singleflight.Result, 1)
	s.mu.Lock()
	running := s.spawn(func() {
		result, err, _ := s.shared.Do(key, func() (any, error) { return work() })
		outcome <- singleflight.Result{Val: result, Err: err}
	})
	s.mu.Unlock()
	if !running {
		return none, s.ctx.Err()
	}
	select {
	case ended := <-outcome:
		result, _ := ended.Val.(T)
		return result, ended.Err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// Status returns the node's use of its store.
func (s *Store) Status() proto.StoreStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	return proto.StoreStatus{UsedBytes: s.used, LimitBytes: s.config.Limit, Versions: len(s.replicas)}
}

// Key is a name within the scope of a token. The token itself never leaves the node.
type Key struct{ Scope, Name string }

// KeyOf checks a name. The empty one stands for all names, and only List takes it.
func KeyOf(name, token string, all bool) (Key, error) {
	if name == "" && !all || len(name) > maxName {
		return Key{}, proto.Errorf(proto.Invalid, "a name has 1 to %d bytes, not %d", maxName, len(name))
	}
	scope := sha256.Sum256([]byte("p2pd store: " + token))
	return Key{hex.EncodeToString(scope[:16]), name}, nil
}
