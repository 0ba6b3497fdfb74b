package recording

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"p2pd/internal/awake"
	"p2pd/internal/observe/profile"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
	"p2pd/rendezvous"
)

// maxNamed is how many nodes an error lists.
const maxNamed = 16

// Cluster tells a controller which nodes there are.
type Cluster interface {
	Members() (live, lost []rendezvous.Member)
	// SharesJob reports whether the node holds a rank of one of this node's groups, or the other end of a connection.
	SharesJob(node string) bool
}

// Client is a connection that makes requests.
type Client struct {
	ID   uint64
	User int
	// Context ends with the connection, and so do the client's exports and its profiles that have no name.
	Context context.Context
}

// Controller runs the profiles of one node's clients.
type Controller struct {
	recorder  *Recorder // this node's, for its name and its clock
	peers     *peer.Exchange
	cluster   Cluster
	lease     time.Duration
	gathering *semaphore.Weighted // bytes of records that are being exported

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup

	// mu guards what follows. Nothing is asked or locked under it.
	mu      sync.Mutex
	runs    map[runKey]*run
	exports map[exportKey]*export
	lastID  uint64
}

// runKey names a profile: a user's by its name, and a connection's by its id.
type runKey struct {
	user       int
	name       string
	client, id uint64
}

// run is one profile: a recording on each of some nodes.
type run struct {
	controller *Controller
	key        runKey
	id         uint64 // by which its client knows it
	recording  recordingID
	// joined says that another client has started the recording, and alone keeps it alive or frees it.
	joined   bool
	settings settings
	targets  []*target
	end      context.CancelFunc

	// turn is held by the one request that is commanding the nodes.
	turn *semaphore.Weighted
	// expires is when a named profile goes. Controller.mu guards it.
	expires time.Time
}

// target is one node of a run.
type target struct {
	node string
	// lost says that the node had gone before the start.
	lost bool

	// The run's turn guards the rest.
	refusal error           // why it did not start
	clock   profile.Reading // from before its oldest record
	drained *drain          // the last export, if that is to be released
}

type drain struct {
	cut   trace.Cut
	clock profile.Reading
}

// NewController returns a controller whose recordings outlive it by the lease.
func NewController(recorder *Recorder, peers *peer.Exchange, cluster Cluster, lease time.Duration) *Controller {
	c := &Controller{
		recorder:  recorder,
		peers:     peers,
		cluster:   cluster,
		lease:     lease,
		gathering: semaphore.NewWeighted(maxGathered),
		runs:      map[runKey]*run{},
		exports:   map[exportKey]*export{},
		// Ids start from the time, so that other nodes take none for one from an earlier run of this daemon.
		lastID: uint64(time.Now().UnixMicro()),
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// Close tells the nodes to discard every profile, and waits for the exports. No request may be under way, or follow.
func (c *Controller) Close() {
	c.cancel()
	c.workers.Wait()
}

// Handle serves one [proto.ProfileRequest], given as JSON. It returns soon after ctx ends.
func (c *Controller) Handle(ctx context.Context, client Client, encoded string) (proto.ProfileResult, error) {
	var request proto.ProfileRequest
	if err := json.Unmarshal([]byte(encoded), &request); err != nil {
		return proto.ProfileResult{}, proto.Errorf(proto.Invalid, "the request is malformed: %v", err)
	}

	switch request.Action {
	case proto.ProfileStart:
		return c.start(ctx, client, request)
	case proto.ProfileJoin:
		return c.join(ctx, client, request)
	case proto.ProfileNext:
		return c.nextPage(ctx, exportKey{client.ID, request.ID})
	case proto.ProfileAbandon:
		c.abandon(exportKey{client.ID, request.ID})
		return proto.ProfileResult{}, nil
	}

	r, err := c.use(keyOf(client, request.Name, request.ID))
	if err != nil {
		return proto.ProfileResult{}, err
	}
	targets, err := r.pick(request.Nodes)
	if err != nil {
		return proto.ProfileResult{}, err
	}

	if r.joined && request.Action == proto.ProfileDiscard {
		r.forget()
		return proto.ProfileResult{}, nil
	}
	if r.joined && request.Action == proto.ProfileRelease {
		return proto.ProfileResult{}, proto.Errorf(proto.Invalid, "only the client that started a recording can empty it")
	}

	switch request.Action {
	case proto.ProfileExport:
		return c.export(ctx, client, r, targets, request)
	case proto.ProfilePause, proto.ProfileResume, proto.ProfileStop, proto.ProfileStatus, proto.ProfileDiscard, proto.ProfileRelease:
		return r.command(ctx, targets, request.Action)
	}
	return proto.ProfileResult{}, proto.Errorf(proto.Invalid, "there is no action %.64q", request.Action)
}

func keyOf(client Client, name string, id uint64) runKey {
	if name != "" {
		return runKey{user: client.User, name: name}
	}
	return runKey{client: client.ID, id: id}
}

// use finds a profile, and puts off its expiry.
func (c *Controller) use(key runKey) (*run, error) {
	c.mu.Lock()
	defer c.mu.Unlock()

	r := c.runs[key]
	switch {
	case r == nil && key.name != "":
		return nil, proto.Errorf(proto.Invalid, "you have no recording named %.128q that was started through node %q", key.name, c.recorder.node)
	case r == nil:
		return nil, proto.Errorf(proto.Invalid, "the recording has been discarded")
	}

	expires := awake.Now().Add(namedRetention)
	if expires.After(r.expires) {
		r.expires = expires
	}
	return r, nil
}

// pick returns the targets with the given names, or with no names, all.
func (r *run) pick(nodes []string) ([]*target, error) {
	if len(nodes) == 0 {
		return r.targets, nil
	}
	for _, node := range nodes {
		if !slices.ContainsFunc(r.targets, func(t *target) bool { return t.node == node }) {
			return nil, proto.Errorf(proto.Invalid, "the recording was not started on node %.128q", node)
		}
	}
	return slices.DeleteFunc(slices.Clone(r.targets), func(t *target) bool { return !slices.Contains(nodes, t.node) }), nil
}
