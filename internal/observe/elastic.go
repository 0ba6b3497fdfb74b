package observe

// Elastic jobs, as status and the metrics show them.

import (
	"p2pd/internal/elastic"
	"p2pd/internal/proto"
	"p2pd/metrics"
)

func (o *Observer) describeJobs() []proto.ElasticStatus {
	described := []proto.ElasticStatus{}
	for _, job := range o.subject.Node.Jobs() {
		described = append(described, describeJob(o.name, job))
	}
	return described
}

func describeJob(node string, job elastic.Status) proto.ElasticStatus {
	status := proto.ElasticStatus{
		Node: node, Name: job.Name, State: job.State, Why: job.Why, Step: job.Step, Group: job.Group,
		MinSize: job.MinSize, GraceSeconds: job.Grace.Seconds(), StuckSeconds: job.Patience.Seconds(),
		Candidates: job.Candidates, Joins: job.Joins, Departures: job.Departures, FailedSteps: job.FailedSteps,
		Members: []proto.ElasticMember{}, Departed: []proto.ElasticDeparture{}, Rivals: []proto.ElasticRival{},
	}
	if job.Job != 0 {
		status.ID = job.Job.String()
	}
	for _, m := range job.Members {
		status.Members = append(status.Members, proto.ElasticMember{ID: m.ID.String(), Rank: m.Rank, Node: m.Node, PID: m.PID, Holds: m.Holds, State: m.State})
	}
	for _, d := range job.Departed {
		status.Departed = append(status.Departed, proto.ElasticDeparture{ID: d.ID.String(), Node: d.Node, PID: d.PID, Cause: d.Cause.String()})
	}
	for _, rival := range job.Rivals {
		status.Rivals = append(status.Rivals, proto.ElasticRival{ID: rival.Job.String(), Node: rival.Node})
	}
	return status
}

func measureJobs(jobs []proto.ElasticStatus) (measured []metrics.ElasticJob) {
	for _, job := range jobs {
		states := map[string]bool{}
		for _, state := range proto.ElasticStates {
			states[state] = state == job.State
		}
		measured = append(measured, metrics.ElasticJob{
			Name: job.Name, ID: job.ID, States: states,
			Members: len(job.Members), MinSize: job.MinSize, Candidates: job.Candidates, Rivals: len(job.Rivals),
			Steps: job.Step, FailedSteps: job.FailedSteps, Joins: job.Joins, Departures: job.Departures,
		})
	}
	return measured
}
