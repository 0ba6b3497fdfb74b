// Package weights keeps named, immutable versions of sets of tensors in memory, and moves them between nodes.
//
// A version's life, a file each:
//
//	session.go    a client's requests come in
//	draft.go      each publishing rank writes its tensors or shards into its own node's memory
//	commit.go     one node joins the drafts into a manifest, numbers it, and tells every node
//	newest.go     before that, and before a fetch, the node asks the others which version is the newest
//	wait.go       a worker that waits for a version is told of it
//	open.go       its node gets the manifest, and finds which pieces the worker needs
//	readers.go    from a neighbour, if the manifest is large and its origin is in another site
//	download.go   it finds who has those, and drives package fetch to bring them
//	keeper.go     one node puts those that fetch it in a chain, and shares out what crosses between sites
//	view.go       the worker reads whole tensors, however they were sharded
//	retention.go  the version is let go
//
// waiters.go and meter.go tell status and recordings who is fetching, and how far each download has come.
//
// No node is in charge of a name, and nothing is on disk.
package weights

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"hash/maphash"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"p2pd/internal/awake"
	"p2pd/internal/flow"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
	"p2pd/internal/weights/fetch"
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
	// AwaitsPeers says that nodes which knew an earlier daemon here may join this one within MeetingTime.
	AwaitsPeers bool
	// Private says that the nodes are a job's own, and Socket is where this one's clients attach.
	Private bool
	Socket  string
	Log     *slog.Logger
	// Count is told how each publish and fetch has ended.
	Count func(operation string, code proto.Code, bytes int64)
	// Tracker records fetches.
	Tracker *trace.Tracker
}

// Network is what the store needs to know of the cluster. Its methods never call back.
type Network interface {
	// Members returns the live nodes, this one included, and those that gossip has lost, each sorted by name.
	Members() (live, lost []Member)
	// Unmet is for a node that has met no other. It returns why there may be some all the same, or nil.
	Unmet() error
	// Unreachable is that of the links.
	Unreachable(node string) error
}

// Store is one node's. It is safe for concurrent use.
type Store struct {
	config   Config
	network  Network
	exchange *peer.Exchange
	fetches  *fetch.Node
	started  time.Time
	nameSeed maphash.Seed    // for shownName
	ctx      context.Context // ends with Close
	cancel   context.CancelFunc
	workers  sync.WaitGroup
	shared   singleflight.Group // so that a node's workers ask the cluster once
	warned   sync.Once          // that weights went to a job's own daemons

	// mu guards what follows, and all replicas and histories. It is not taken for single pieces, and never held across a wait or a write.
	mu         sync.Mutex
	used       int64
	drafts     map[uint64]*Draft
	histories  map[Key]*history
	replicas   map[uint64]*replica      // by their record's ID
	named      map[Key][]*replica       // newest first
	loading    map[uint64]chan struct{} // by ID: closed when the download of that manifest has ended
	lastHeard  map[string]bool          // the nodes that answered when last a majority did; nil until then
	lastNumber int64                    // the last that this node gave to a version

	members  map[string]uint64   // the incarnation of each live node, at the last MembersChanged
	awaited  map[Key]int         // how many fetches wait for a version of each name
	waiters  map[*waiter]bool    // every fetch of a client, in whatever state
	catchUps map[string]*catchUp // by node
	changed  chan struct{}       // closed, and replaced, when those fetches should look again
}

// New returns an empty store, which answers other stores on the exchange, and sends them pieces on the layer.
func New(config Config, network Network, exchange *peer.Exchange, layer *flow.Layer) *Store {
	s := &Store{
		config:    config,
		network:   network,
		exchange:  exchange,
		started:   awake.Now(),
		nameSeed:  maphash.MakeSeed(),
		drafts:    map[uint64]*Draft{},
		histories: map[Key]*history{},
		replicas:  map[uint64]*replica{},
		named:     map[Key][]*replica{},
		loading:   map[uint64]chan struct{}{},
		awaited:   map[Key]int{},
		waiters:   map[*waiter]bool{},
		catchUps:  map[string]*catchUp{},
		changed:   make(chan struct{}),
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.fetches = fetch.NewNode(config.Node, layer, fetch.DefaultLimits, replicaTable{s})
	s.serveTopics()
	s.workers.Go(s.tidy)
	s.workers.Go(s.endMeetingTime)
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

// outsideLock is spawn for work that must happen. Once the store is closing, it is done at once. It needs s.mu.
func (s *Store) outsideLock(work func()) {
	spawned := s.spawn(work)
	if !spawned {
		work()
	}
}

// detached runs work for as long as it takes, and waits for it only until ctx ends. Calls with one key share one run.
func detached[T any](ctx context.Context, s *Store, key string, work func() (T, error)) (T, error) {
	var zero T
	outcome := make(chan singleflight.Result, 1)
	s.mu.Lock()
	running := s.spawn(func() {
		result, err, _ := s.shared.Do(key, func() (any, error) { return work() })
		outcome <- singleflight.Result{Val: result, Err: err}
	})
	s.mu.Unlock()
	if !running {
		return zero, s.ctx.Err()
	}
	select {
	case ended := <-outcome:
		result, _ := ended.Val.(T)
		return result, ended.Err
	case <-ctx.Done():
		return zero, ctx.Err()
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

// keyOf checks a name. The empty one stands for all names, and only a list takes it.
func keyOf(name, token string, all bool) (Key, error) {
	if name == "" && !all || len(name) > maxName {
		return Key{}, proto.Errorf(proto.Invalid, "a name has 1 to %d bytes, not %d", maxName, len(name))
	}
	return Key{scopeOf(token), name}, nil
}

func scopeOf(token string) string {
	hash := sha256.Sum256([]byte("p2pd store: " + token))
	return hex.EncodeToString(hash[:16])
}
