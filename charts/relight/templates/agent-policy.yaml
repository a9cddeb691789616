# RBAC lets every agent patch the status of every node, and a status patch can change metadata too.
# This narrows it to Relight's conditions on the node that the agent's token is bound to.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: relight-agent
  labels: {{- include "relight.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:relight-agent"
  variables:
    - name: ours
      expression: '["RelightGPUFault", "RelightLinkFault", "RelightHostFault"]'
    - name: conditions
      expression: object.status.?conditions.orValue([])
    - name: earlier
      expression: oldObject.status.?conditions.orValue([])
  validations:
    - expression: >-
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [object.metadata.name]
      message: an agent may write only to its own node
      reason: Forbidden
    - expression: object.spec == oldObject.spec
      message: an agent may not change a node's spec
      reason: Forbidden
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        dyn(object.metadata).?ownerReferences == dyn(oldObject.metadata).?ownerReferences
      message: an agent may not change a node's metadata
      reason: Forbidden
    - expression: >-
        dyn(object.status).all(key, key == "conditions" ||
          (key in dyn(oldObject.status) && dyn(object.status)[key] == dyn(oldObject.status)[key])) &&
        dyn(oldObject.status).all(key, key in dyn(object.status))
      message: an agent may change nothing in a node's status but conditions
      reason: Forbidden
    - expression: >-
        variables.conditions.all(each, each.type in variables.ours || each in variables.earlier) &&
        variables.earlier.all(each, each.type in variables.ours || each in variables.conditions)
      message: an agent may write only Relight's conditions
      reason: Forbidden
    - expression: >-
        variables.conditions.filter(each, each.type in variables.ours).size() <= variables.ours.size() &&
        variables.conditions.all(each, !(each.type in variables.ours) ||
          (each.?message.orValue("").size() <= 65536 && each.?reason.orValue("").size() <= 256 &&
           each.status in ["True", "False", "Unknown"]))
      message: an agent's condition must be one of each type, True, False or Unknown, and at most 65536 characters
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: relight-agent
  labels: {{- include "relight.labels" . | nindent 4 }}
spec:
  policyName: relight-agent
  validationActions: [Deny]
