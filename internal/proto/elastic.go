package proto

import "p2pd/internal/wire"

const (
	// ElasticRecordSize is the size of the memory in which a member of an elastic job keeps its votes.
	ElasticRecordSize = 192 << 10
	// MaxMemberships bounds the elastic jobs that one client is in.
	MaxMemberships = 64
)

// Enter carries an EnterRequest as JSON, and shares the memfd that comes with it as the member's record.
// Its Op names the membership, and is done when that ends.
type Enter struct {
	Op      uint64
	Request string
}

// Step carries a StepRequest as JSON.
type Step struct {
	Op, Membership uint64
	Request        string
}

func (f Enter) Append(to []byte) []byte {
	return finish(to, begin(to, KindEnter).U64(f.Op).Text(f.Request))
}

func (f *Enter) Parse(r *wire.Reader) { *f = Enter{r.U64(), r.Text()} }

func (f Step) Append(to []byte) []byte {
	return finish(to, begin(to, KindStep).U64(f.Op).U64(f.Membership).Text(f.Request))
}

func (f *Step) Parse(r *wire.Reader) { *f = Step{r.U64(), r.U64(), r.Text()} }

// EnterRequest asks to be a member of an elastic job.
type EnterRequest struct {
	Job    string `json:"job"`
	Token  string `json:"token,omitempty"`
	Create bool   `json:"create,omitempty"`
	// Only a founder's terms and first step count.
	ElasticTerms
	Step uint64 `json:"step,omitempty"`
}

// ElasticTerms are what a job's founder has chosen. In a request, 0 stands for the default.
type ElasticTerms struct {
	MinSize           int   `json:"min_size,omitempty"`
	GraceMilliseconds int64 `json:"grace_ms,omitempty"`
	StuckMilliseconds int64 `json:"stuck_ms,omitempty"`
}

// The actions of a StepRequest, and their results.
const (
	StepCheck   = "check"   // Entered, once the job has been found or founded
	StepRegroup = "regroup" // Round
	StepFilled  = "filled"  // an empty object
	StepCommit  = "commit"  // Outcome
	StepLeave   = "leave"   // an empty object
	StepWhy     = "why"     // Why; it may be asked beside any other
)

// StepRequest is what a member asks of its job. Asking again gives the same answer.
type StepRequest struct {
	Action string `json:"action"`
	// Number and Step are those of the Round. A regroup has only the Step of the last answer.
	Number uint64 `json:"number,omitempty"`
	Step   uint64 `json:"step,omitempty"`
	OK     bool   `json:"ok,omitempty"`
}

// Why says what a member is waiting for.
type Why struct {
	Why string `json:"why"`
}

// Entered describes the job that a member has found or founded.
type Entered struct {
	ID      string `json:"id"`
	Step    uint64 `json:"step"`
	Founded bool   `json:"founded"`
	ElasticTerms
}

// Round is one attempt at a step.
type Round struct {
	// ID is the job's. It differs from that of Entered if that job ended before this member's first round.
	ID     string `json:"id"`
	Number uint64 `json:"number"`
	Step   uint64 `json:"step"`
	// Group is the name to join. It stays the same for as long as the open group may be used.
	Group string `json:"group"`
	Rank  int    `json:"rank"`
	Size  int    `json:"size"`
	// Holders are the ranks that have the state, oldest first. The others take it from them.
	Holders []int `json:"holders"`
	// Nodes and Members, which are ids, are by rank.
	Nodes   []string `json:"nodes"`
	Members []string `json:"members"`
	// LeftOut says why the others have gone on without this member since its last answer, if they have.
	LeftOut string `json:"left_out"`
}

// Outcome says whether a step has counted. LeftOut is as in Round.
type Outcome struct {
	Counted bool   `json:"counted"`
	Step    uint64 `json:"step"`
	LeftOut string `json:"left_out"`
}

// ElasticStatus describes an elastic job that has a member on this node, as this node sees it.
type ElasticStatus struct {
	// Node is the one whose view of the job this is.
	Node string `json:"node"`
	Name string `json:"name"`
	// ID is empty until the job has been found or founded.
	ID string `json:"id"`
	// State is one of ElasticStates. Why says what the job is waiting for, if anything.
	State string `json:"state"`
	Why   string `json:"why"`
	// Step is how many steps have counted, and Group is that of the present one.
	Step         uint64          `json:"step"`
	Group        string          `json:"group"`
	MinSize      int             `json:"min_size"`
	GraceSeconds float64         `json:"grace_seconds"`
	StuckSeconds float64         `json:"stuck_seconds"`
	Members      []ElasticMember `json:"members"`
	// Candidates counts those that have asked to join.
	Candidates  int    `json:"candidates"`
	Joins       uint64 `json:"joins"`
	Departures  uint64 `json:"departures"`
	FailedSteps uint64 `json:"failed_steps"`
	// Departed has the latest departures, oldest first.
	Departed []ElasticDeparture `json:"departed"`
	// Rivals are other live jobs of the same name.
	Rivals []ElasticRival `json:"rivals"`
}

// ElasticStates are the values of ElasticStatus.State.
var ElasticStates = []string{"searching", "joining", "running", "waiting", "no majority", "ended"}

// ElasticMember is one member of an elastic job.
type ElasticMember struct {
	ID   string `json:"id"`
	Rank int    `json:"rank"`
	Node string `json:"node"`
	PID  int    `json:"pid"`
	// Holds is false of a newcomer that has yet to get the state.
	Holds bool   `json:"holds"`
	State string `json:"state"`
}

// ElasticDeparture is a member that is no more.
type ElasticDeparture struct {
	ID    string `json:"id"`
	Node  string `json:"node"`
	PID   int    `json:"pid"`
	Cause string `json:"cause"`
}

// ElasticRival is another job's id, and a node that knows it.
type ElasticRival struct {
	ID   string `json:"id"`
	Node string `json:"node"`
}
