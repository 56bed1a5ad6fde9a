"""DLRM-DCNv2 on Criteo's click logs."""
