package observe

// Elastic jobs, as status and the metrics show them.

import (
	"p2pd/internal/proto"
	"p2pd/metrics"
)

// describeJobs never returns nil, which JSON would show as null.
func (o *Observer) describeJobs() []proto.ElasticStatus {
	return append([]proto.ElasticStatus{}, o.subject.Node.Jobs()...)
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
