// SPDX-License-Identifier: GPL-2.0
/*
 * Guest only. A vfio variant driver that adds nothing to vfio-pci-core. It has
 * the name and one ID of the real Grace driver, which Debian builds only for
 * Arm, so the kernel's own tools write its line in modules.alias.
 */
#include <linux/module.h>
#include <linux/vfio_pci_core.h>
#include <linux/version.h>

static int open_device(struct vfio_device *device)
{
	struct vfio_pci_core_device *core = container_of(device, struct vfio_pci_core_device, vdev);
	int err = vfio_pci_core_enable(core);

	if (!err)
		vfio_pci_core_finish_enable(core);
	return err;
}

static const struct vfio_device_ops ops = {
	.name = KBUILD_MODNAME,
	.init = vfio_pci_core_init_dev,
	.release = vfio_pci_core_release_dev,
	.open_device = open_device,
	.close_device = vfio_pci_core_close_device,
	.ioctl = vfio_pci_core_ioctl,
	.read = vfio_pci_core_read,
	.write = vfio_pci_core_write,
	.mmap = vfio_pci_core_mmap,
	.request = vfio_pci_core_request,
	.match = vfio_pci_core_match,
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 2, 0)
	.bind_iommufd = vfio_iommufd_physical_bind,
	.unbind_iommufd = vfio_iommufd_physical_unbind,
	.attach_ioas = vfio_iommufd_physical_attach_ioas,
	.detach_ioas = vfio_iommufd_physical_detach_ioas,
#endif
};

static int probe(struct pci_dev *dev, const struct pci_device_id *id)
{
	struct vfio_pci_core_device *core = vfio_alloc_device(vfio_pci_core_device, vdev, &dev->dev, &ops);
	int err;

	if (IS_ERR(core))
		return PTR_ERR(core);
	dev_set_drvdata(&dev->dev, core);
	err = vfio_pci_core_register_device(core);
	if (err)
		vfio_put_device(&core->vdev);
	return err;
}

static void remove(struct pci_dev *dev)
{
	struct vfio_pci_core_device *core = dev_get_drvdata(&dev->dev);

	vfio_pci_core_unregister_device(core);
	vfio_put_device(&core->vdev);
}

static const struct pci_device_id ids[] = { { PCI_DRIVER_OVERRIDE_DEVICE_VFIO(PCI_VENDOR_ID_NVIDIA, 0x2342) }, {} };
MODULE_DEVICE_TABLE(pci, ids);

static struct pci_driver variant = {
	.name = KBUILD_MODNAME, .id_table = ids, .probe = probe, .remove = remove, .driver_managed_dma = true,
};
module_pci_driver(variant);
MODULE_DESCRIPTION("Stub vfio variant driver");
MODULE_LICENSE("GPL");
