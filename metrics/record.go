package metrics

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// SetFamilies sets the IP families in use, and starts their series at zero. kube-proxy syncs each family separately.
// We write both in one transaction, so each sync is recorded under every family.
func (m *Metrics) SetFamilies(families ...model.Family) {
	families = slices.Clone(families)
	m.families.Store(&families)
	for _, family := range families {
		label := family.String()
		m.syncFailures.WithLabelValues(label)
		m.cleanupFailures.WithLabelValues(label)
		m.flowsDeleted.WithLabelValues(label)
		m.relayListeners.WithLabelValues(label)
		m.relayFailures.WithLabelValues(label)
		m.programmingDuration.WithLabelValues(label)
		m.noLocalEndpoints.WithLabelValues("internal", label)
		m.noLocalEndpoints.WithLabelValues("external", label)
	}
	m.SyncQueued()
}

// ServiceChanged records a Service event. kube-proxy counts it once for each family.
func (m *Metrics) ServiceChanged() { m.serviceChanges.Add(float64(len(*m.families.Load()))) }

// SyncQueued records a request for a sync.
func (m *Metrics) SyncQueued() {
	for _, family := range *m.families.Load() {
		m.lastQueued.WithLabelValues(family.String()).SetToCurrentTime()
	}
}

// ObserveSync records a sync that has just ended, in failure if err is not nil.
func (m *Metrics) ObserveSync(full bool, took time.Duration, err error) {
	kind := m.partialSyncDuration
	if full {
		kind = m.fullSyncDuration
	}
	for _, family := range *m.families.Load() {
		label := family.String()
		m.syncDuration.WithLabelValues(label).Observe(took.Seconds())
		kind.WithLabelValues(label).Observe(took.Seconds())
		if err != nil {
			m.syncFailures.WithLabelValues(label).Inc()
		} else {
			m.lastSync.WithLabelValues(label).SetToCurrentTime()
		}
	}
}

// CleanupFailed records a failure to remove unused chains or sets.
func (m *Metrics) CleanupFailed() {
	for _, family := range *m.families.Load() {
		m.cleanupFailures.WithLabelValues(family.String()).Inc()
	}
}

// ObserveProgramming records the time from a slice change's trigger to its rules.
func (m *Metrics) ObserveProgramming(family model.Family, took time.Duration) {
	m.programmingDuration.WithLabelValues(family.String()).Observe(took.Seconds())
}

// SetNoLocalEndpoints records how many Service ports have a Local internal or
// external policy, and endpoints only elsewhere.
func (m *Metrics) SetNoLocalEndpoints(family model.Family, internal, external int) {
	m.noLocalEndpoints.WithLabelValues("internal", family.String()).Set(float64(internal))
	m.noLocalEndpoints.WithLabelValues("external", family.String()).Set(float64(external))
}

// HealthzAnswered records the status code of an answer to /healthz.
func (m *Metrics) HealthzAnswered(code int) { m.healthz.WithLabelValues(strconv.Itoa(code)).Inc() }

// LivezAnswered records the status code of an answer to /livez.
func (m *Metrics) LivezAnswered(code int) { m.livez.WithLabelValues(strconv.Itoa(code)).Inc() }

// ObserveFlowScan records a scan of the conntrack table.
func (m *Metrics) ObserveFlowScan(family model.Family, took time.Duration) {
	m.scanDuration.WithLabelValues(family.String()).Observe(took.Seconds())
}

// FlowDeleted records the deletion of a stale flow.
func (m *Metrics) FlowDeleted(family model.Family) {
	m.flowsDeleted.WithLabelValues(family.String()).Inc()
}

// AddRelayListeners records localhost NodePorts that opened or, if negative, closed.
func (m *Metrics) AddRelayListeners(family model.Family, delta int) {
	m.relayListeners.WithLabelValues(family.String()).Add(float64(delta))
}

// RelayBindFailed records a failed bind of a localhost NodePort.
func (m *Metrics) RelayBindFailed(family model.Family) {
	m.relayFailures.WithLabelValues(family.String()).Inc()
}

// RepairReason says why the rules were rewritten.
type RepairReason string

// The reasons for a repair.
const (
	ForeignWrite RepairReason = "foreign_write" // something else wrote to our tables
	LostEvents   RepairReason = "lost_events"   // notifications were lost, so something may have
)

// Repaired records a repair.
func (m *Metrics) Repaired(reason RepairReason) { m.repairs.WithLabelValues(string(reason)).Inc() }

const success, failure = "success", "failure"

func result(err error) string {
	if err != nil {
		return failure
	}
	return success
}

// ConfigReloaded records a change to the configuration file, refused if err is not nil.
func (m *Metrics) ConfigReloaded(err error) { m.configReloads.WithLabelValues(result(err)).Inc() }

// ManifestsReloaded records a change to the manifests, refused if err is not nil.
func (m *Metrics) ManifestsReloaded(err error) {
	if err != nil {
		m.manifestsRefused.Set(1)
	} else {
		m.manifestsRefused.Set(0)
	}
	m.manifestReloads.WithLabelValues(result(err)).Inc()
}

// ProblemsChanged gives a Service one series for each reason in after, and deletes those of its other reasons in before.
func (m *Metrics) ProblemsChanged(service model.Name, before, after []model.Problem) {
	namespace, name := text(service.Namespace), text(service.Name)
	for _, problem := range after {
		m.problems.WithLabelValues(namespace, name, text(problem.Reason)).Set(1)
	}
	for _, old := range before {
		if !slices.ContainsFunc(after, func(p model.Problem) bool { return p.Reason == old.Reason }) {
			m.problems.DeleteLabelValues(namespace, name, text(old.Reason))
		}
	}
}

// SetNodeAside records whether another node is set aside.
func (m *Metrics) SetNodeAside(node string, aside bool) {
	if aside {
		m.nodesAside.WithLabelValues(text(node)).Set(1)
	} else {
		m.nodesAside.DeleteLabelValues(text(node))
	}
}

// NodesChecked counts checks of suspected nodes. A count of zero starts the series.
func (m *Metrics) NodesChecked(result string, count int) {
	m.nodeChecks.WithLabelValues(result).Add(float64(count))
}

// RefusalOutcome says what followed an endpoint's refusal.
type RefusalOutcome string

// The outcomes. A connection that two endpoints refuse has both.
const (
	Retried RefusalOutcome = "retried" // another endpoint was tried
	Refused RefusalOutcome = "refused" // the client got the reset
)

// CountRefusal records a refusal by any endpoint.
func (m *Metrics) CountRefusal(outcome RefusalOutcome) {
	m.refusals.WithLabelValues(string(outcome)).Inc()
}

// CountServiceRefusal records a refusal in the series of one Service port.
func (m *Metrics) CountServiceRefusal(service model.Name, port string, outcome RefusalOutcome) {
	m.serviceRefusals.WithLabelValues(text(service.Namespace), text(service.Name), text(port), string(outcome)).Inc()
}

// ForgetRefusals deletes a Service's series of refusals.
func (m *Metrics) ForgetRefusals(service model.Name) {
	m.serviceRefusals.DeletePartialMatch(labelsOf(service))
}

// CountReset records a connection that was ended because its pod was gone.
func (m *Metrics) CountReset() { m.resets.WithLabelValues().Inc() }

// CountServiceReset records such a connection in the series of one Service port.
func (m *Metrics) CountServiceReset(service model.Name, port string) {
	m.serviceResets.WithLabelValues(text(service.Namespace), text(service.Name), text(port)).Inc()
}

// ForgetResets deletes a Service's series of resets.
func (m *Metrics) ForgetResets(service model.Name) {
	m.serviceResets.DeletePartialMatch(labelsOf(service))
}

func labelsOf(service model.Name) map[string]string {
	return map[string]string{"namespace": text(service.Namespace), "service": text(service.Name)}
}

// text makes s fit for a label: the client library panics on invalid UTF-8.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }
